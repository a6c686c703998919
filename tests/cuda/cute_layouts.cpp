// Prints the layouts of NVIDIA's CuTe, one line of JSON each, for test_cute.py. It needs no GPU.
#include <cstdint>
#include <cstdio>

#include <cute/arch/util.hpp>

// CuTe can find a shared memory address only on a device. Here this array is the shared memory.
alignas(1024) static char shared[64 << 10];
static uint32_t shared_address(const void *pointer) { return (const char *)pointer - shared; }
#define cast_smem_ptr_to_uint shared_address

#include <cute/swizzle_layout.hpp>

#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>
#include <cute/atom/mma_traits_sm90_gmma.hpp>

using namespace cute;
using GMMA::Major;

template <class Entry> void table(const char *name, int rows, int columns, Entry entry) {
  printf(", \"%s\": [", name);
  for (int row = 0; row < rows; row++) {
    printf(row ? ", [" : "[");
    for (int column = 0; column < columns; column++)
      printf(column ? ", %llu" : "%llu", (unsigned long long)entry(row, column));
    printf("]");
  }
  printf("]");
}

// A layout from a thread and one of its values to a place in a column-major matrix.
template <class Layout> void by_thread(const char *name, Layout layout) {
  table(name, size<0>(layout), size<1>(layout), layout);
}

template <class Op> void fragments(const char *name) {
  using Traits = MMA_Traits<Op>;
  printf("{\"name\": \"%s\"", name);
  by_thread("lhs", typename Traits::ALayout{});
  if constexpr (size(typename Traits::ThrID{}) == 32) by_thread("rhs", typename Traits::BLayout{});
  by_thread("accumulator", typename Traits::CLayout{});
  puts("}");
}

// Both layouts lead from a thread and one of its bits to a bit of the four matrices.
template <class Op> void load(const char *name) {
  printf("{\"name\": \"%s\"", name);
  by_thread("source", typename Copy_Traits<Op>::SrcLayout{});
  by_thread("destination", typename Copy_Traits<Op>::DstLayout{});
  puts("}");
}

template <Major MAJOR, int ROWS, class Tile> void descriptors(const char *name, Tile tile) {
  constexpr int K = 32 / sizeof(typename Tile::value_type);
  table(name, size<0>(tile) / ROWS, size<1>(tile) / K, [&](int row, int step) {
    auto operand = local_tile(tile, Shape<Int<ROWS>, Int<K>>{}, make_coord(row, step));
    return GMMA::make_gmma_desc<MAJOR>(operand).desc_;
  });
}

// Atoms are repeated along the strided axis first, as TMA's boxes lay them out.
template <class T, Major MAJOR, template <class, Major> class Atom, int EXTENT, int KC>
void tile(const char *name) {
  using Order = conditional_t<MAJOR == Major::K, Step<_1, _2>, Step<_2, _1>>;
  auto layout = tile_to_shape(Atom<T, MAJOR>{}, Shape<Int<EXTENT>, Int<KC>>{}, Order{});
  auto tensor = make_tensor(make_smem_ptr((T *)shared), layout);
  printf("{\"name\": \"%s\"", name);
  table("positions", EXTENT, KC, [&](int own, int k) { return &tensor(own, k) - (T *)shared; });
  descriptors<MAJOR, EXTENT>("whole", tensor);
  if constexpr (EXTENT == 128) descriptors<MAJOR, 64>("halves", tensor);
  puts("}");
}

// The name holds an element's bytes, the contiguous axis, the swizzle, the extent and kc.
#define TILE(bytes, major, swizzle, extent, kc)                                                    \
  tile<uint_bit_t<8 * bytes>, Major::major, GMMA::Layout_SW##swizzle##_Atom, extent, kc>(          \
      "tile " #bytes " " #major " " #swizzle " " #extent " " #kc)

int main() {
  fragments<SM80_16x8x16_F32F16F16F32_TN>("mma.f16");
  fragments<SM80_16x8x16_F32BF16BF16F32_TN>("mma.bf16");
  fragments<SM80_16x8x8_F32TF32TF32F32_TN>("mma.tf32");
  fragments<SM80_16x8x32_S32S8S8S32_TN>("mma.s8");
  fragments<SM80_16x8x32_S32U8U8S32_TN>("mma.u8");
  fragments<SM80_16x8x32_S32S8U8S32_TN>("mma.s8.u8");
  fragments<SM80_16x8x32_S32U8S8S32_TN>("mma.u8.s8");

  fragments<SM90_64x128x16_F32F16F16_RS<Major::K, Major::K>>("wgmma.f16");
  fragments<SM90_64x128x16_F32BF16BF16_RS<Major::K, Major::K>>("wgmma.bf16");
  fragments<SM90_64x128x8_F32TF32TF32_RS_TN<>>("wgmma.tf32");
  fragments<SM90_64x128x32_S32S8S8_RS_TN>("wgmma.s8");
  fragments<SM90_64x128x32_S32U8U8_RS_TN>("wgmma.u8");

  load<SM75_U32x4_LDSM_N>("ldmatrix");
  load<SM75_U16x8_LDSM_T>("ldmatrix.trans");

  TILE(1, K, 128, 128, 256), TILE(4, K, 128, 128, 64);
  TILE(2, K, 128, 128, 128), TILE(2, K, 64, 128, 96), TILE(2, K, 32, 128, 48);
  TILE(2, MN, 128, 128, 48), TILE(2, MN, 64, 128, 48), TILE(2, MN, 32, 128, 48);
  TILE(2, MN, 64, 96, 48), TILE(2, MN, 32, 48, 48);
}
