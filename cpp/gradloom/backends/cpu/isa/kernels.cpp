// Compiled once per instruction set; GRADLOOM_ISA names it.
#include "gradloom/backends/cpu/isa/decoding_attention.h"
#include "gradloom/backends/cpu/isa/maps.h"
#include "gradloom/backends/cpu/isa/micro_kernels.h"
#include "gradloom/backends/cpu/isa/packing.h"
#include "gradloom/backends/cpu/isa/pools.h"
#include "gradloom/backends/cpu/isa/rows.h"
#include "gradloom/backends/cpu/isa/skinny.h"
#include "gradloom/backends/cpu/isa/sparse.h"
#include "gradloom/backends/cpu/isa/winograd.h"

namespace gradloom::cpu {
namespace {

template <class Element>
constexpr OperandKernels kOperandKernels{pack_b<Element>, skinny_by_rows<Element>, skinny_by_dots<Element>};

constexpr Kernels all_kernels() {
  Kernels kernels{.width = kWidth,
                  .tile_vectors = kTileVectors,
                  .channelwise = channelwise,
                  .pack_a = pack_a,
                  .float32 = kOperandKernels<float>,
                  .float16 = kOperandKernels<Float16>,
                  .bfloat16 = kOperandKernels<BFloat16>,
                  .all_finite = all_finite,
                  .list_nonzeros = list_nonzeros,
                  .sparse_rows = sparse_rows<>,
                  .winograd = {kWinograd<2>, kWinograd<4>},
                  .float_maps = kFloatMaps,
                  .integer_maps = kIntegerMaps,
                  .float_folds = kFloatFolds,
                  .integer_folds = kIntegerFolds,
                  .load = {convert_grid<uint8_t, float, kIsSet>, convert_grid<uint8_t, int64_t, kUnchanged>,
                           convert_grid<int32_t, int64_t, kUnchanged>, convert_grid<int64_t, int64_t, kUnchanged>,
                           load_narrow<Float16, kLoadHalves>,
                           load_narrow<BFloat16, convert_grid<uint16_t, float, widen_brain>>, copy_floats},
                  .store = {convert_grid<float, uint8_t, kUnchanged>, convert_grid<int64_t, uint8_t, kUnchanged>,
                            convert_grid<int64_t, int32_t, kUnchanged>, convert_grid<int64_t, int64_t, kUnchanged>,
                            kStoreHalves, convert_grid<float, uint16_t, narrow_brain>, copy_floats},
                  .store_floats_as_int32 = store_floats_as_int32,
                  .max_pool = max_pool,
                  .max_pool_pick = max_pool_pick,
                  .max_pool_grad = max_pool_grad,
                  .sum_pool = sum_pool,
                  .sum_pool_grad = sum_pool_grad,
                  .softmax = softmax,
                  .log_softmax = log_softmax,
                  .standardize = standardize,
                  .rms_norm = rms_norm,
                  .label_losses = label_losses,
                  .arg_extreme = arg_extreme,
                  .random = random_floats,
                  .query_tile = kQueryTile,
                  .attend_float32 = {attend_tile<float>, attend_part<float>},
                  .attend_float16 = {attend_tile<Float16>, attend_part<Float16>},
                  .join_parts = join_parts,
                  .attention_grad_tile = attention_grad_tile,
                  .rotate = rotate,
                  .spin_fma = spin_fma};
  add_micro_kernels<1, true>(kernels);
  return kernels;
}

}  // namespace

namespace GRADLOOM_ISA {
// Constant, so that no code for this instruction set runs when the library loads.
extern constinit const Kernels kKernels = all_kernels();
}  // namespace GRADLOOM_ISA

}  // namespace gradloom::cpu
