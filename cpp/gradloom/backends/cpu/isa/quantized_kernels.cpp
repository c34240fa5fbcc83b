// Compiled once per kind of integer dot product; GRADLOOM_ISA names it.
#include "gradloom/backends/cpu/isa/integer_panels.h"

namespace gradloom::cpu {
namespace {

// Most instruction sets treat wide codes like the others, and need no second micro-kernel.
template <bool kIsWide>
constexpr bool kNeedsWideSums = kIsWide && Products<true>::kOffset != Products<false>::kOffset;

template <class Format>
constexpr FormatKernels kKernelsOf{
    expand<Format>, dots<Format>, pack_rows<Format>,
    multiply_panel<kNeedsWideSums<Format::kIsWide>, Format::kHasHalves, Format::kHasBias>};

constexpr Named<const FormatKernels*> kFormatKernels[] = {
    {"q4_0", &kKernelsOf<Q4_0>}, {"q4_1", &kKernelsOf<Q4_1>},     {"q5_0", &kKernelsOf<Q5_0>},
    {"q5_1", &kKernelsOf<Q5_1>}, {"q8_0", &kKernelsOf<Q8_0>},     {"q2_k", &kKernelsOf<Q2_K>},
    {"q3_k", &kKernelsOf<Q3_K>}, {"q4_k", &kKernelsOf<Q4_K>},     {"q5_k", &kKernelsOf<Q5_K>},
    {"q6_k", &kKernelsOf<Q6_K>}, {"iq4_nl", &kKernelsOf<IQ4_NL>}, {"iq4_xs", &kKernelsOf<IQ4_XS>},
    {nullptr, nullptr}};

}  // namespace

namespace GRADLOOM_ISA {
extern constinit const QuantizedKernels kQuantizedKernels{
    .formats = kFormatKernels,
    .mr = kPanelMR,
    .nr = kPanelVectors * kWidth,
    .strip_length = kStripLength,
    .dots_strip_bytes = sizeof(RoundedStrip) + sizeof(RoundedBlock) / kStripsPerBlock,
    .panel_strip_bytes = kPieces * sizeof(PanelGroup),
    .round_for_dots = round_for_dots,
    .round_for_panels = round_for_panels,
    .round_columns = round_columns,
    .multiply_rounded_panel = multiply_panel<kNeedsWideSums<true>, false, false>};
}  // namespace GRADLOOM_ISA

}  // namespace gradloom::cpu
