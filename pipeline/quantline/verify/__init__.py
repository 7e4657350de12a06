"""The verdict, the findings and the remedies, for our models and for those of any other tool."""
