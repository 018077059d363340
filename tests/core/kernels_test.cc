#include <cmath>
#include <random>

#include "check.h"
#include "core/kernels/copy.h"
#include "core/kernels/reduce.h"
#include "core/kernels/signs.h"

using namespace pdc;

namespace {

// Every finite value widens in order and narrows back, and what lies between two of them goes to
// the nearer, or at a tie to the even one.
template <typename Half>
void check_rounding(uint16_t infinity, float smallest, float largest) {
  const auto widen = [](uint16_t bits) { return static_cast<float>(bit_cast<Half>(bits)); };
  CHECK(widen(1) == smallest && widen(infinity - 1) == largest && std::isinf(widen(infinity)));
  for (uint16_t bits = 0; bits + 1 < infinity; ++bits) {
    const float low = widen(bits), high = widen(bits + 1), tie = low + (high - low) / 2;
    CHECK(low < high && Half(low).bits == bits && Half(-low).bits == (bits | 0x8000));
    CHECK(Half(std::nextafter(tie, low)).bits == bits);
    CHECK(Half(std::nextafter(tie, high)).bits == bits + 1);
    CHECK(Half(tie).bits == bits + bits % 2);
  }
  CHECK(Half(std::numeric_limits<float>::max()).bits == infinity);
  CHECK(std::isnan(static_cast<float>(Half(bit_cast<float>(0x7f800001u)))));
}

}  // namespace

TEST(half_floats_round_to_nearest_even) {
  check_rounding<Float16>(0x7c00, 0x1p-24f, 65504);
  check_rounding<BFloat16>(0x7f80, 0x1p-133f, 0x1.fep127f);
}

TEST(the_chosen_kernel_gives_the_bits_of_a_plain_loop) {
  std::mt19937 random(1);
  for (DType dtype : {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64}) {
    with_float_type(dtype, [&](auto type) {
      using T = decltype(type);
      for (int trial = 0; trial < 200; ++trial) {
        // Random bits, so subnormals, infinities and NaNs too, starting off any vector boundary.
        const size_t count = random() % 700;
        std::vector<std::vector<T>> inputs(1 + random() % 5, std::vector<T>(count + 1));
        Reduction reduction{dtype, 1.0 / inputs.size(), {}, {}};
        for (auto& input : inputs) {
          char* bytes = reinterpret_cast<char*>(input.data() + 1);
          for (size_t i = 0; i < count * sizeof(T); ++i) bytes[i] = random();
          reduction.inputs.push_back(bytes);
        }
        std::vector<T> fast(count), portable(count);
        reduction.outputs = {reinterpret_cast<char*>(fast.data())};
        reduce(reduction, count);
        reduction.outputs = {reinterpret_cast<char*>(portable.data())};
        reduce_portable(reduction, 0, count);

        for (size_t i = 0; i < count; ++i) {
          auto sum = static_cast<Wide<T>>(inputs[0][i + 1]);
          for (size_t k = 1; k < inputs.size(); ++k) sum += static_cast<Wide<T>>(inputs[k][i + 1]);
          const auto expected = static_cast<T>(sum * static_cast<Wide<T>>(reduction.scale));
          for (const T& found : {fast[i], portable[i]}) {
            CHECK(std::isnan(sum) ? std::isnan(static_cast<Wide<T>>(found))
                                  : std::memcmp(&found, &expected, sizeof(T)) == 0);
          }
        }
      }
    });
  }
}

TEST(boxes_are_swapped_at_any_alignment_and_nothing_else_is_touched) {
  std::mt19937 random(5);
  for (int trial = 0; trial < 2000; ++trial) {
    std::string box(500, 0), in = box, out = box;
    for (std::string* each : {&box, &in, &out})
      std::generate(each->begin(), each->end(), std::ref(random));
    const size_t bytes = random() % 400, box_at = random() % 70, out_at = random() % 70;
    const Stores stores = trial % 2 ? Stores::kCached : Stores::kStreamed;
    std::string wanted_box = box, wanted_out = out;
    wanted_out.replace(out_at, bytes, box, box_at, bytes);
    if (random() % 2) {
      copy_piece(&box[box_at], &out[out_at], bytes, stores);
    } else {
      wanted_box.replace(box_at, bytes, in, 3, bytes);
      swap_box(&box[box_at], &in[3], &out[out_at], bytes, stores);
    }
    CHECK(box == wanted_box && out == wanted_out);
  }
}

TEST(sign_kernels_agree_and_put_the_first_value_in_the_top_bit) {
  std::mt19937 random(6);
  std::vector<float> start(3 * 1000);
  for (float& value : start) value = std::normal_distribution<float>()(random);
  const auto outcome = [&](const SignKernels& kernels) {
    std::vector<float> all = start;
    float *values = &all[0], *residual = &all[1000], *totals = &all[2000];
    const float first[] = {1, -1, -0.0f, -2, -3, -4, -5, -6};
    std::copy_n(first, 8, values);
    std::fill_n(residual, 8, -0.0f);
    std::vector<uint8_t> signs(125);
    const double squares = kernels.pack(values, residual, signs.data(), 1000);
    CHECK(signs[0] == 0b10100000);
    kernels.add(signs.data(), 0.3f, totals, 1000);
    kernels.settle(values, residual, 0.7f, signs.data() + 1, 1.1f, 992);
    return std::tuple(squares, signs, all);
  };
  CHECK(outcome(sign_kernels()) == outcome(portable_sign_kernels()));
}
