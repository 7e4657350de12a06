from quantline.cli import main

main()
