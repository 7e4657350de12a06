// Runs CUDA kernels on the CPU. Each thread of a block is a coroutine. A warp runs as far as it can
// before the next one starts, so a missing barrier gives wrong results.
#include <math.h>
#include <setjmp.h>
#include <ucontext.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <utility>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define CUDART_INF_F INFINITY
#define CUDART_INF INFINITY
#define CUDART_NAN_F NAN
using uchar = unsigned char;
using half = _Float16;
struct alignas(4) half2 { half x, y; };
struct alignas(8) half4 { half x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) int2 { int x, y; };
struct alignas(16) int4 { int x, y, z, w; };
struct alignas(8) uint2 { uint x, y; };
struct alignas(16) uint4 { uint x, y, z, w; };
inline int2 make_int2(int x, int y) { return {x, y}; }
inline int4 make_int4(int x, int y, int z, int w) { return {x, y, z, w}; }
inline half __float2half_rn(float x) { return x; }
template <class A, class B> auto min(A a, B b) { return a < b || b != b ? a : b; }
template <class A, class B> auto max(A a, B b) { return a > b || b != b ? a : b; }

static struct { unsigned x, y, z; } threadIdx, blockIdx;

namespace emulation {
enum State { kReady, kAtWarpBarrier, kAtBarrier, kDone };
constexpr int kWarp = 32, kStack = 64 * 1024;
static struct Thread { jmp_buf place; State state; bool is_started; } threads[1024];
static jmp_buf scheduler;
static int current;
static std::function<void()> kernel;

static void pause(State state) {
  threads[current].state = state;
  if (!_setjmp(threads[current].place)) _longjmp(scheduler, 1);
}

static void resume(int number, const unsigned* block) {
  Thread& thread = threads[current = number];
  threadIdx = {number % block[0], number / block[0] % block[1], number / block[0] / block[1]};
  if (_setjmp(scheduler)) return;
  if (std::exchange(thread.is_started, true)) _longjmp(thread.place, 1);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = malloc(kStack), .ss_size = kStack};
  makecontext(&context, [] { while (true) kernel(), pause(kDone); }, 0);
  setcontext(&context);
}

static void run_block(const unsigned* block) {
  int count = block[0] * block[1] * block[2];
  do {
    for (int first = 0; first < count; first += kWarp) {
      do {
        for (int number = first; number < min(first + kWarp, count); ++number) resume(number, block);
      } while (threads[first].state == kAtWarpBarrier);
    }
    for (int number = 0; number < count; ++number) {
      if (threads[number].state != threads[0].state) abort();  // some thread missed a barrier
    }
  } while (threads[0].state == kAtBarrier);
}

template <class... Types>
void launch(void (*function)(Types...), const unsigned* grid, const unsigned* block, void** values) {
  kernel = [&] {
    [&]<size_t... n>(std::index_sequence<n...>) {
      function(*static_cast<Types*>(values[n])...);
    }(std::index_sequence_for<Types...>());
  };
  for (unsigned n = 0; n < grid[0] * grid[1] * grid[2]; ++n) {
    blockIdx = {n % grid[0], n / grid[0] % grid[1], n / grid[0] / grid[1]};
    run_block(block);
  }
}

template <class Type> Type part(int word, int index) {
  Type values[4 / sizeof(Type)];
  memcpy(values, &word, 4);
  return values[index];
}

// The places of the fragments' elements are those of the PTX manual, for m16n8k32 with 8-bit
// operands and m16n8k16 with float16. Lane 31 comes last, so it finds both matrices complete.
template <class A, class B, class Sum>
void mma(Sum& d0, Sum& d1, Sum& d2, Sum& d3, int a0, int a1, int a2, int a3, int b0, int b1,
         Sum c0, Sum c1, Sum c2, Sum c3) {
  constexpr int n = 4 / sizeof(A);
  static Sum left[16][8 * n], right[8][8 * n], product[16][8];
  int lane = current % kWarp, group = lane >> 2, in_group = lane % 4;
  int a[] = {a0, a1, a2, a3}, b[] = {b0, b1};
  for (int i = 0; i < 4 * n; ++i) {
    bool is_upper = i < n || (2 * n <= i && i < 3 * n);
    int along = in_group * n + i % n + (i >= 2 * n) * 4 * n;
    left[group + 8 * !is_upper][along] = part<A>(a[i / n], i % n);
  }
  for (int i = 0; i < 2 * n; ++i) {
    right[group][in_group * n + i % n + (i >= n) * 4 * n] = part<B>(b[i / n], i % n);
  }
  for (int place = 0; lane == kWarp - 1 && place < 16 * 8; ++place) {
    Sum& sum = product[place / 8][place % 8] = 0;
    for (int k = 0; k < 8 * n; ++k) sum += left[place / 8][k] * right[place % 8][k];
  }
  pause(kAtWarpBarrier);
  d0 = c0 + product[group][2 * in_group], d1 = c1 + product[group][2 * in_group + 1];
  d2 = c2 + product[group + 8][2 * in_group], d3 = c3 + product[group + 8][2 * in_group + 1];
  pause(kAtWarpBarrier);
}

template <class A> void dp4a(int& d, int a, int b, int c) {
  for (int i = 0; i < 4; ++i) c += part<A>(a, i) * part<int8_t>(b, i);
  d = c;
}

template <class Type> Type from_lane(Type value, int lane) {
  static Type values[kWarp];
  values[current % kWarp] = value;
  pause(kAtWarpBarrier);
  value = values[lane];
  pause(kAtWarpBarrier);
  return value;
}
}  // namespace emulation

inline void __syncthreads() { emulation::pause(emulation::kAtBarrier); }
inline unsigned __activemask() { return ~0u; }
template <class Type> Type __shfl_sync(unsigned, Type value, int lane, int width) {
  return emulation::from_lane(value, emulation::current % 32 / width * width + lane % width);
}
template <class Type> Type __shfl_down_sync(unsigned, Type value, int delta, int width) {
  int lane = emulation::current % 32;
  return emulation::from_lane(value, lane % width + delta < width ? lane + delta : lane);
}
