// Seeded random programs, in which each op takes the results, and so the layouts, of earlier ones.
// LOCKSTEP_RANDOM_PROGRAMS sets how many.
#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <random>

#include "support/support.h"

namespace lockstep::test {
namespace {

constexpr int kSteps = 8;
constexpr int64_t kMostElements = 3000;

int program_count() {
  const char* count = std::getenv("LOCKSTEP_RANDOM_PROGRAMS");
  return count != nullptr ? std::stoi(count) : 40;
}

/// The standard's distributions differ between libraries; its engines do not.
class Dice {
 public:
  explicit Dice(int seed) : engine_(seed) {}
  int operator()(int64_t sides) { return static_cast<int>(engine_() % sides); }

  /// Sizes on both sides of a 16-byte pack and of a warp, and now and then none.
  Shape shape() {
    constexpr std::array<int64_t, 12> kSizes = {1, 1, 2, 2, 3, 4, 5, 8, 9, 16, 33, 64};
    Shape shape;
    for (int rank = 1 + (*this)(4); rank > 0; --rank) {
      const int64_t size = (*this)(40) == 0 ? 0 : kSizes[(*this)(kSizes.size())];
      shape.push_back(shape.numel() * size <= kMostElements / 4 ? size : 1);
    }
    return shape;
  }

 private:
  std::mt19937 engine_;
};

/// The part of `other`'s elements, repeated if need be, that fills `shape`. It stays a view where it can.
Tensor fitted(In other, const Shape& shape) {
  if (other.shape() == shape) return other;
  Tensor flat = other.numel() == 0 ? other.sum().view({1}) : other.flatten();
  if (flat.numel() < shape.numel()) flat = flat.expand({shape.numel() / flat.numel() + 1, -1}).flatten();
  return flat.slice(0, flat.numel() - shape.numel()).view(shape);
}

struct Step {
  std::string name;
  std::function<Tensor(In x, In other)> op;
};

/// An op that suits an `x` of this shape. It must be smooth almost everywhere, and not amplify much.
Step choose(Dice& dice, const Shape& shape, bool casts) {
  const int dim = dice(shape.size());
  const int64_t size = shape[dim];
  const int64_t width = shape[shape.size() - 1];
  const int64_t number = 1 + dice(3);
  const DType dtype = casts ? kFloatingTypes[dice(kFloatingTypes.size())] : F64;
  Shape broadcast = shape;
  for (int64_t& length : broadcast) length = dice(3) == 0 ? 1 : length;
  Dims order;
  for (int d = 0; d < shape.size(); ++d) {
    order.push_back(d);
    std::swap(order[d], order[dice(d + 1)]);
  }
  const auto like = [](In x, In other, const Shape& wanted) { return fitted(other, wanted).to(x.dtype()); };
  const MemoryFormat format = dice(2) == 0 ? MemoryFormat::Contiguous : MemoryFormat::ChannelsLast;
  const auto image = [=](In x) {
    return x.dim() == 4 && x.size(0) > 1
               ? x
               : x.reshape({1, -1, shape.size() > 1 ? x.size(-2) : 1, width}).to(format);
  };

  std::vector<Step> steps = {
      {"permute", [=](In x, In) { return x.permute(order); }},
      {"slice", [=](In x, In) { return x.slice(dim, size > 1 ? 1 : 0, size, number); }},
      {"expand", [=](In x, In) { return x.slice(dim, 0, 1).expand(shape); }},
      {"flatten", [=](In x, In) { return x.flatten(dim); }},
      {"to", [=](In x, In) { return x.to(dtype); }},
      {"add", [=](In x, In y) { return x + fitted(y, broadcast); }},
      {"mul", [=](In x, In y) { return fitted(y, broadcast) * x; }},
      {"div", [=](In x, In y) { return x / (sigmoid(fitted(y, broadcast)) + 1); }},
      {"where", [=](In x, In y) { return where(x > 0.123, x, fitted(y, broadcast)); }},
      {"lerp", [=](In x, In y) { return lerp(x, like(x, y, broadcast), 0.25); }},
      {"tanh", [](In x, In) { return tanh(x); }},
      {"gelu", [](In x, In) { return gelu(x); }},
      {"silu", [](In x, In) { return silu(x); }},
      {"sin", [](In x, In) { return sin(x); }},
      {"square", [](In x, In) { return square(x); }},
      {"sum", [=](In x, In) { return x.sum(dim, true); }},
      {"softmax", [=](In x, In) { return softmax(x, dim); }},
      {"cat", [=](In x, In y) { return cat({fitted(y, shape), x}, dim).slice(dim, number); }},
      {"linear", [=](In x, In y) { return linear(x, like(x, y, {number, width}), like(x, y, number)); }},
      {"matmul", [=](In x, In y) { return matmul(x, like(x, y, {8, width}).transpose(0, 1)); }},
  };
  if (shape.numel() > 0) {
    steps.insert(
        steps.end(),
        {{"mean", [=](In x, In) { return x.mean(dim, true); }},
         {"amax", [=](In x, In) { return x.amax(dim, true); }},
         {"log_softmax", [=](In x, In) { return log_softmax(x, dim); }},
         {"index_select",
          [=](In x, In) {
            return x.index_select(dim, tensor({size - 1, size / 2, size - 1}).to(x.device()));
          }},
         {"layer_norm", [=](In x, In y) { return layer_norm(x, width, like(x, y, width), {}, 0.1); }},
         {"rms_norm", [=](In x, In y) { return rms_norm(x, width, like(x, y, width), 0.1); }},
         {"group_norm", [=](In x, In) { return group_norm(image(x), 1, {}, {}, 0.1); }},
         {"format", [=](In x, In) { return image(x).to(format); }},
         {"batch_norm_relu",
          [=](In x, In y) {
            const Tensor both = cat({image(x), sin(image(x) + 1)});
            return batch_norm_relu(both, like(x, y, both.shape()) + 0.321, {}, {}, {}, {},
                                   {.training = true, .eps = 0.1});
          }},
         {"avg_pool2d", [=](In x, In) { return avg_pool2d(image(x), 2, {.padding = 1}); }},
         {"conv2d", [=](In x, In y) {
            return conv2d(image(x), like(x, y, {2, image(x).size(1), 3, 2}), {},
                          {.stride = number, .padding = 1});
          }}});
  }
  return steps[dice(std::ssize(steps))];
}

/// Calls `apply` for each step, with the positions of its operands among the values so far.
void run_program(int seed, Tensors& values, bool casts,
                 const std::function<Tensor(const Step&, int x, int other)>& apply) {
  Dice dice(seed);
  for (int i = 0; i < kSteps; ++i) {
    const int x = dice(3) == 0 ? dice(std::ssize(values)) : static_cast<int>(values.size()) - 1;
    const int other = dice(std::ssize(values));
    values.push_back(apply(choose(dice, values[x].shape(), casts), x, other));
  }
}

/// Keeps sums of products from growing step after step.
Tensor tamed(const Step& step, In result) {
  for (const char* name : {"mul", "square", "sum", "linear", "matmul", "conv2d"}) {
    if (step.name == name) return tanh(result * 0.25);
  }
  return result;
}

TEST(RandomPrograms, HaveTheDerivativesOfFiniteDifferences) {
  for (int seed = 0; seed < program_count(); ++seed) {
    Dice dice(-1 - seed);
    std::string listing;
    const auto program = [&](In a, In b) {
      Tensors values = {a, b};
      listing.clear();
      run_program(seed, values, false, [&](const Step& step, int x, int other) {
        listing += ' ' + step.name;
        return tamed(step, step.op(values[x], values[other]));
      });
      for (Tensor& value : values) value = value.flatten();
      return cat(values);
    };
    const Tensor a = sample(dice.shape());
    EXPECT_TRUE(differentiates({program, a, sample(dice.shape())})) << "program " << seed << ':' << listing;
  }
}

/// The result, and then the gradients of both operands.
Tensors with_gradients(const Step& step, In x, In other) {
  const Tensors leaves = {x.detach().requires_grad_(), other.detach().requires_grad_()};
  const Tensor result = step.op(leaves[0], leaves[1]);
  const Tensor seed = cos(arange(result.numel())).view(result.shape()).to(result.dtype()).to(result.device());
  Tensors results = grad(result, leaves, {.grad_output = seed, .allow_unused = true});
  results.insert(results.begin(), result);
  for (Tensor& tensor : results) tensor = tensor.defined() ? tensor.detach() : zeros({0});
  return results;
}

TEST(RandomPrograms, GiveTheValuesAndGradientsOfTheCpuBackend) {
  if (device().is_cpu()) GTEST_SKIP() << "it compares the CUDA backend with the CPU's";
  for (int seed = 0; seed < 4 * program_count(); ++seed) {
    Dice dice(-1 - seed);
    Tensors here;
    Tensors on_cpu;
    for (int i = 0; i < 2; ++i) {
      const Shape shape = dice.shape();
      here.push_back(sample(shape, kFloatingTypes[dice(kFloatingTypes.size())]));
      on_cpu.push_back(here.back().to(Device::cpu()));
    }
    run_program(seed, here, true, [&](const Step& step, int x, int other) {
      const Tensors actual = with_gradients(step, here[x], here[other]);
      const Tensors expected = with_gradients(step, on_cpu[x], on_cpu[other]);
      const double limit = std::max(
          {tolerance(here[x].dtype()), tolerance(here[other].dtype()), tolerance(actual[0].dtype())});
      for (size_t i = 0; i < actual.size(); ++i) {
        EXPECT_EQ(actual[i].dtype(), expected[i].dtype());
        EXPECT_TRUE(matches(actual[i], expected[i], limit))
            << "program " << seed << ", result " << i << " of " << step.name << " on " << here[x].dtype()
            << ' ' << here[x].shape() << " with strides " << here[x].strides();
      }
      // Both sides go on from the same values, so that no rounding piles up. Views keep their layouts.
      on_cpu.push_back(tamed(step, expected[0]));
      return identical(actual[0], on_cpu.back()) ? actual[0] : on_cpu.back().to(device());
    });
  }
}

}  // namespace
}  // namespace lockstep::test
