// Models the PTX instructions that kernels use, inside the namespace of emulator.h.
// Each is named as in PTX, with `_` for `.`, and takes its operands in the order of its text.
// Fragments lie as the PTX ISA's formulas say. test_emulator.py holds them to CUTLASS's layouts.

static unsigned lane_of_thread() { return current % WARP; }

// Every lane of a warp offers its operands and pauses. Then this runs once.
static void (*warp_instruction)();

static void join_warp(void (*instruction)()) {
  warp_instruction = instruction;
  pause(IN_WARP_INSTRUCTION);
}

// Conversions.

static float from_f16(unsigned bits) {
  const unsigned sign = (bits & 0x8000) << 16, rest = (bits & 0x7fff) << 13;
  if ((bits & 0x7c00) == 0x7c00) return __uint_as_float(sign | 0x7f800000 | rest);
  return __uint_as_float(sign | rest) * 0x1p112f;  // This also serves subnormal numbers.
}

static void cvt_f32_f16(float& value, unsigned short bits) { value = from_f16(bits); }

static void cvt_rn_f16_f32(unsigned short& bits, float value) {
  const unsigned sign = __float_as_uint(value) >> 16 & 0x8000;
  const unsigned size = __float_as_uint(fabsf(value));
  if (value != value) bits = 0x7fff;
  else if (fabsf(value) >= 65520.0f) bits = sign | 0x7c00;
  else if (fabsf(value) < 0x1p-14f) bits = sign | (unsigned)rintf(fabsf(value) * 0x1p24f);
  else bits = sign | (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
}

static void cvt_rn_bf16_f32(unsigned short& bits, float value) {
  const unsigned whole = __float_as_uint(value);
  bits = value != value ? 0x7fff : (whole + 0x7fff + (whole >> 16 & 1)) >> 16;
}

static void cvt_rna_tf32_f32(unsigned& bits, float value) {
  bits = value != value ? 0x7fffffff : (__float_as_uint(value) + 0x1000) & ~0x1fffu;
}

// Products. A register holds `packed` elements, the first in its lowest bits.

static float tf32_in(unsigned word, int) { return __uint_as_float(word & ~0x1fffu); }
static float f16_in(unsigned word, int place) { return from_f16(word >> 16 * place & 0xffff); }
static float bf16_in(unsigned word, int place) { return __uint_as_float(word >> 16 * place << 16); }
static int u8_in(unsigned word, int place) { return (uint8_t)(word >> 8 * place); }
static int s8_in(unsigned word, int place) { return (int8_t)(word >> 8 * place); }

template <class Sum, int packed, Sum (*left_in)(unsigned, int), Sum (*right_in)(unsigned, int)>
struct Mma {
  enum { DEPTH = 8 * packed };
  static inline Sum left[16][DEPTH], right[DEPTH][8], products[16][8];

  // It is most of the work, even in a kernel that is not worth optimizing.
  __attribute__((optimize("O2"), no_sanitize("bounds", "alignment"))) static void multiply() {
    memset(products, 0, sizeof products);
    for (int i = 0; i < 16; ++i)
      for (int k = 0; k < DEPTH; ++k)
        for (int j = 0; j < 8; ++j) products[i][j] += left[i][k] * right[k][j];
  }

  static void run(Sum& d0, Sum& d1, Sum& d2, Sum& d3, unsigned a0, unsigned a1, unsigned a2,
                  unsigned a3, unsigned b0, unsigned b1, Sum c0, Sum c1, Sum c2, Sum c3) {
    const unsigned group = lane_of_thread() / 4, member = lane_of_thread() % 4;
    for (int place = 0; place < packed; ++place) {
      const int low = member * packed + place, high = low + DEPTH / 2;
      left[group][low] = left_in(a0, place), left[group + 8][low] = left_in(a1, place);
      left[group][high] = left_in(a2, place), left[group + 8][high] = left_in(a3, place);
      right[low][group] = right_in(b0, place), right[high][group] = right_in(b1, place);
    }
    join_warp(multiply);
    d0 = c0 + products[group][2 * member], d1 = c1 + products[group][2 * member + 1];
    d2 = c2 + products[group + 8][2 * member], d3 = c3 + products[group + 8][2 * member + 1];
  }
};

#define mma_sync_aligned_m16n8k8_row_col_f32_tf32_tf32_f32 \
  Mma<float, 1, emulator::tf32_in, emulator::tf32_in>::run
#define mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32 \
  Mma<float, 2, emulator::f16_in, emulator::f16_in>::run
#define mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32 \
  Mma<float, 2, emulator::bf16_in, emulator::bf16_in>::run
#define mma_sync_aligned_m16n8k32_row_col_s32_u8_s8_s32 \
  Mma<int, 4, emulator::u8_in, emulator::s8_in>::run

// Shared memory, in chunks of 16 bytes. Its 32 banks serve the chunks of 8 lanes in one cycle.

enum { CHUNK = 16, PHASE = 8, NO_ACCESS = ~0u };
extern "C" { long bank_phases, bank_conflicts; }  // A conflict is one more cycle for a phase.

static char* chunk_at(unsigned address) {
  if (address % CHUNK || address + (size_t)CHUNK > shared_bytes) __builtin_trap();
  return (char*)shared + address;
}

static void count_conflicts(const unsigned* addresses) {
  int cycles = 0, turns[PHASE] = {};
  for (int lane = 0; lane < PHASE; ++lane) {
    bool is_new = addresses[lane] != NO_ACCESS;
    for (int other = 0; other < lane; ++other) is_new &= addresses[other] != addresses[lane];
    if (is_new) cycles = max(cycles, ++turns[addresses[lane] / CHUNK % PHASE]);
  }
  if (cycles) bank_phases += 1, bank_conflicts += cycles - 1;
}

static unsigned matrix_rows[WARP];
static uint16_t matrices[4][8][8];

static void load_matrices() {
  for (int lane = 0; lane < WARP; ++lane)
    memcpy(matrices[lane / 8][lane % 8], chunk_at(matrix_rows[lane]), CHUNK);
  for (int matrix = 0; matrix < 4; ++matrix) count_conflicts(matrix_rows + 8 * matrix);
}

template <bool transposed>
static void ldmatrix(unsigned& d0, unsigned& d1, unsigned& d2, unsigned& d3, unsigned address) {
  matrix_rows[lane_of_thread()] = address;
  join_warp(load_matrices);
  const unsigned row = lane_of_thread() / 4, column = lane_of_thread() % 4 * 2;
  unsigned* words[] = {&d0, &d1, &d2, &d3};
  for (int matrix = 0; matrix < 4; ++matrix) {
    auto& at = matrices[matrix];
    *words[matrix] = transposed ? at[column][row] | at[column + 1][row] << 16
                                : at[row][column] | at[row][column + 1] << 16;
  }
}

#define ldmatrix_sync_aligned_m8n8_x4_shared_b16 ldmatrix<false>
#define ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16 ldmatrix<true>

// Between two pauses, the lanes' first writes are one instruction, their second ones the next.
enum { MOST_COPIES = 512 };
static unsigned written[MOST_COPIES][WARP], write_counts[WARP];

static char* chunk_to_write(unsigned address) {
  written[write_counts[lane_of_thread()]++][lane_of_thread()] = address;
  return chunk_at(address);
}

static void count_copy_conflicts() {
  for (int first = 0; first < WARP; first += PHASE) {
    unsigned most = 0;
    for (int lane = first; lane < first + PHASE; ++lane) most = max(most, write_counts[lane]);
    for (unsigned turn = 0; turn < most; ++turn) {
      for (int lane = first; lane < first + PHASE; ++lane)
        if (turn >= write_counts[lane]) written[turn][lane] = NO_ACCESS;
      count_conflicts(written[turn] + first);
    }
  }
  memset(write_counts, 0, sizeof write_counts);
}

static void st_shared_v4_b32(unsigned address, unsigned x, unsigned y, unsigned z, unsigned w) {
  const unsigned words[] = {x, y, z, w};
  memcpy(chunk_to_write(address), words, CHUNK);
}

// A copy may land at any time until its wait. So it spoils its place at once, and lands only then.
struct Copy { char* to; const void* from; unsigned bytes, group; };
struct Copies { Copy queue[MOST_COPIES]; unsigned count, groups; };
static Copies in_flight[MOST_THREADS];

static void forget_copies(unsigned threads) {
  for (unsigned thread = 0; thread < threads; ++thread)
    in_flight[thread].count = in_flight[thread].groups = 0;
}

static void cp_async_cg_shared_global_L2_128B(unsigned address, const void* source, unsigned size,
                                              unsigned bytes) {
  if (size != CHUNK || bytes > size || (uintptr_t)source % CHUNK) __builtin_trap();
  Copies& mine = in_flight[current];
  char* to = chunk_to_write(address);
  memset(to, 0xff, CHUNK);
  mine.queue[mine.count++] = {to, source, bytes, mine.groups};
}

static void cp_async_commit_group() { ++in_flight[current].groups; }

static void cp_async_wait_group(unsigned pending) {
  Copies& mine = in_flight[current];
  unsigned kept = 0;
  for (unsigned number = 0; number < mine.count; ++number) {
    const Copy copy = mine.queue[number];
    if (copy.group + pending >= mine.groups) {
      mine.queue[kept++] = copy;
    } else {
      memset(copy.to, 0, CHUNK);
      if (copy.bytes) memcpy(copy.to, copy.from, copy.bytes);
    }
  }
  mine.count = kept;
}
