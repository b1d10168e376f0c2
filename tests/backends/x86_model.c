// Models x86 instructions from Intel's descriptions of them. Each takes the bytes of its result,
// a place for that result, and then a pointer to each operand in the intrinsic's order.
#include <math.h>
#include <stdint.h>
#include <string.h>

// Where hardware would fault, the first reason is kept and the instruction does nothing.
const char *fault;
#define REQUIRE(condition, reason) \
  if (!(condition)) {              \
    if (!fault) fault = reason;    \
    return;                        \
  }

static int32_t clamp(int32_t x, int32_t low, int32_t high) {
  return x < low ? low : x > high ? high : x;
}

void model_pmaddwd(int bytes, uint32_t *out, int16_t *a, int16_t *b) {
  for (int i = 0; i < bytes / 4; i++)
    out[i] = (uint32_t)(a[2 * i] * b[2 * i]) + (uint32_t)(a[2 * i + 1] * b[2 * i + 1]);
}

void model_pmaddubsw(int bytes, int16_t *out, uint8_t *a, int8_t *b) {
  for (int i = 0; i < bytes / 2; i++)
    out[i] = clamp(a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1], INT16_MIN, INT16_MAX);
}

void model_vpdpbusd(int bytes, uint32_t *out, uint32_t *sums, uint8_t *a, int8_t *b) {
  memcpy(out, sums, bytes);
  for (int i = 0; i < bytes; i++) out[i / 4] += a[i] * b[i];
}

void model_vpdpwssd(int bytes, uint32_t *out, uint32_t *sums, int16_t *a, int16_t *b) {
  memcpy(out, sums, bytes);
  for (int i = 0; i < bytes / 2; i++) out[i / 2] += a[i] * b[i];
}

// Each 128 bits of a packed result hold those bits of the first operand, and then of the second.
void model_packssdw(int bytes, int16_t *out, int32_t *a, int32_t *b) {
  for (int i = 0; i < bytes / 2; i++)
    out[i] = clamp((i % 8 < 4 ? a : b)[i / 8 * 4 + i % 4], INT16_MIN, INT16_MAX);
}

void model_packuswb(int bytes, uint8_t *out, int16_t *a, int16_t *b) {
  for (int i = 0; i < bytes; i++)
    out[i] = clamp((i % 16 < 8 ? a : b)[i / 16 * 8 + i % 8], 0, UINT8_MAX);
}

static float flushed(float x) { return fpclassify(x) == FP_SUBNORMAL ? copysignf(0, x) : x; }

static float widened(uint16_t half) {
  uint32_t bits = (uint32_t)half << 16;
  float x;
  memcpy(&x, &bits, sizeof x);
  return flushed(x);
}

static float add_product(float sum, uint16_t a, uint16_t b) {
  return flushed(fmaf(widened(a), widened(b), flushed(sum)));
}

void model_vdpbf16ps(int bytes, float *out, float *sums, uint16_t *a, uint16_t *b) {
  for (int i = 0; i < bytes / 4; i++)
    out[i] = add_product(add_product(sums[i], a[2 * i + 1], b[2 * i + 1]), a[2 * i], b[2 * i]);
}

void model_vcvtneps2bf16(int bytes, uint16_t *out, float *values) {
  for (int i = 0; i < bytes / 2; i++) {
    float x = flushed(values[i]);
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    uint32_t kept = bits >> 16, dropped = bits & 0xFFFF;
    int rounds_up = dropped > 0x8000 || (dropped == 0x8000 && kept % 2);
    out[i] = isnan(x) ? kept | 0x40 : kept + rounds_up;
  }
}

// Leave to use AMX belongs to the process, and the registers belong to each thread.
enum { TILES = 8, MOST_ROWS = 16, MOST_BYTES = 64 };
enum { SYS_ARCH_PRCTL = 158, ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };
int permitted;
_Atomic int configured_threads;
static _Thread_local struct {
  int palette, start_row, rows[TILES], bytes[TILES];
  union {
    uint8_t u8[MOST_BYTES];
    int8_t s8[MOST_BYTES];
    uint16_t bf16[MOST_BYTES / 2];
    uint32_t u32[MOST_BYTES / 4];
    float f32[MOST_BYTES / 4];
  } data[TILES][MOST_ROWS];
} unit;

// If a test lists the start and end of each buffer, a tile may be loaded from nowhere else.
uintptr_t bounds[64][2];
int buffers;

static int is_in_a_buffer(uint8_t *start, int bytes) {
  for (int i = 0; i < buffers; i++)
    if (bounds[i][0] <= (uintptr_t)start && (uintptr_t)start + bytes <= bounds[i][1]) return 1;
  return !buffers;
}

void model_syscall(int bytes, int64_t *out, int64_t *number, int64_t *code, int64_t *state) {
  REQUIRE(*number == SYS_ARCH_PRCTL && *code == ARCH_REQ_XCOMP_PERM, "an unknown system call");
  REQUIRE(*state == XFEATURE_XTILEDATA, "a request for another state");
  permitted = 1;
  *out = 0;
}

void model_tilerelease(int bytes, void *out) {
  configured_threads -= unit.palette;
  memset(&unit, 0, sizeof unit);
}

void model_ldtilecfg(int bytes, void *out, uint8_t **address) {
  uint8_t *given = *address;
  REQUIRE(given[0] <= 1, "#GP: an unknown palette");
  model_tilerelease(0, 0);
  if (!given[0]) return;
  for (int i = 2; i < 64; i++) {
    int is_reserved = i < 16 || (i >= 32 && i < 48) || i >= 56;
    REQUIRE(!is_reserved || !given[i], "#GP: a reserved byte is set");
  }
  for (int t = 0; t < TILES; t++) {
    unit.bytes[t] = given[16 + 2 * t] | given[17 + 2 * t] << 8;
    unit.rows[t] = given[48 + t];
    REQUIRE(unit.bytes[t] <= MOST_BYTES && unit.rows[t] <= MOST_ROWS, "#GP: a tile is too large");
    REQUIRE(!unit.bytes[t] == !unit.rows[t], "#GP: a tile is half configured");
  }
  unit.palette = 1;
  unit.start_row = given[1];
  configured_threads++;
}

#define REQUIRE_TILE(t)                                                             \
  REQUIRE(permitted, "SIGILL: the process has not asked for AMX");                  \
  REQUIRE(unit.palette && t < TILES && unit.rows[t], "#UD: a tile is not configured")
#define REQUIRE_WORDS(t) \
  REQUIRE_TILE(t);       \
  REQUIRE(unit.bytes[t] % 4 == 0, "#UD: a tile's rows are not whole words")

void model_tilezero(int bytes, void *out, uint8_t *tile) {
  REQUIRE_TILE(*tile);
  memset(unit.data[*tile], 0, sizeof unit.data[0]);
  unit.start_row = 0;
}

void model_tileloadd(int bytes, void *out, uint8_t *tile, uint8_t **base, int64_t *stride) {
  REQUIRE_WORDS(*tile);
  REQUIRE(unit.start_row < unit.rows[*tile], "#UD: the start row is outside the tile");
  for (int row = unit.start_row; row < unit.rows[*tile]; row++) {
    uint8_t *source = *base + row * *stride;
    REQUIRE(is_in_a_buffer(source, unit.bytes[*tile]), "#PF: a load from outside the buffers");
    memcpy(&unit.data[*tile][row], source, unit.bytes[*tile]);
  }
  unit.start_row = 0;
}

void model_tilestored(int bytes, void *out, uint8_t *tile, uint8_t **base, int64_t *stride) {
  REQUIRE_WORDS(*tile);
  REQUIRE(unit.start_row < unit.rows[*tile], "#UD: the start row is outside the tile");
  for (int row = unit.start_row; row < unit.rows[*tile]; row++)
    memcpy(*base + row * *stride, &unit.data[*tile][row], unit.bytes[*tile]);
  unit.start_row = 0;
}

#define REQUIRE_PRODUCT(c, a, b)                                                     \
  REQUIRE_WORDS(c);                                                                  \
  REQUIRE_WORDS(a);                                                                  \
  REQUIRE_WORDS(b);                                                                  \
  REQUIRE(c != a && c != b && a != b, "#UD: a product names a tile twice");          \
  REQUIRE(unit.rows[c] == unit.rows[a] && unit.bytes[c] == unit.bytes[b] &&          \
              unit.bytes[a] == 4 * unit.rows[b],                                     \
          "#UD: the tiles' shapes do not match");                                    \
  unit.start_row = 0

void model_tdpbusd(int bytes, void *out, uint8_t *c, uint8_t *a, uint8_t *b) {
  REQUIRE_PRODUCT(*c, *a, *b);
  for (int m = 0; m < unit.rows[*c]; m++)
    for (int k = 0; k < unit.bytes[*a]; k++)
      for (int n = 0; n < unit.bytes[*c] / 4; n++)
        unit.data[*c][m].u32[n] += unit.data[*a][m].u8[k] * unit.data[*b][k / 4].s8[4 * n + k % 4];
}

// The even and the odd products have sums of their own, which meet at the end.
void model_tdpbf16ps(int bytes, void *out, uint8_t *c, uint8_t *a, uint8_t *b) {
  REQUIRE_PRODUCT(*c, *a, *b);
  for (int m = 0; m < unit.rows[*c]; m++)
    for (int n = 0; n < unit.bytes[*c] / 4; n++) {
      float sums[2] = {0, 0};
      for (int k = 0; k < unit.bytes[*a] / 2; k++) {
        uint16_t weight = unit.data[*b][k / 2].bf16[2 * n + k % 2];
        sums[k % 2] = add_product(sums[k % 2], unit.data[*a][m].bf16[k], weight);
      }
      float *sum = &unit.data[*c][m].f32[n];
      *sum = flushed(flushed(*sum) + flushed(sums[0] + sums[1]));
    }
}
