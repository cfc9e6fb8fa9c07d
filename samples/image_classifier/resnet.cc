#include "resnet.h"

#include <regex>

namespace resnet {

using namespace lockstep;

namespace {

nn::Conv2d convolution(int64_t in, int64_t out, int64_t size, int64_t stride = 1, int64_t groups = 1) {
  return {in, out, size, {.stride = stride, .padding = size / 2, .groups = groups, .bias = false}};
}

}  // namespace

std::optional<Architecture> architecture_named(const std::string& name) {
  const std::map<std::string, std::array<int, 4>> depths = {
      {"10", {1, 1, 1, 1}},   {"14", {1, 1, 1, 1}},   {"18", {2, 2, 2, 2}},
      {"26", {2, 2, 2, 2}},   {"34", {3, 4, 6, 3}},   {"50", {3, 4, 6, 3}},
      {"101", {3, 4, 23, 3}}, {"152", {3, 8, 36, 3}}, {"200", {3, 24, 36, 3}}};
  const std::map<std::string, std::vector<int64_t>> stems = {
      {"", {}}, {"c", {32, 32, 64}}, {"d", {32, 32, 64}}, {"s", {64, 64, 128}}, {"t", {24, 32, 64}}};
  const std::regex form(R"((?:wide_)?resne(?:x)?t(\d{2,3})([cdst]?)(?:(_2)|_(32|64)x(4|8|16|32)d)?)");
  std::smatch parts;
  if (name.size() > 32 || !std::regex_match(name, parts, form) || !depths.contains(parts[1])) return {};
  if (name.starts_with("wide_") != parts[3].matched || name.starts_with("resnext") != parts[4].matched)
    return {};
  return Architecture{.depths = depths.at(parts[1]),
                      .bottleneck = parts[1] != "10" && parts[1] != "18" && parts[1] != "34",
                      .cardinality = parts[4].matched ? std::stoi(parts[4]) : 1,
                      .base_width = parts[5].matched   ? std::stoi(parts[5])
                                    : parts[3].matched ? 128
                                                       : 64,
                      .deep_stem = stems.at(parts[2]),
                      .avg_down = parts[2] == "d" || parts[2] == "t"};
}

Block::Block(const Architecture& a, int64_t in, int64_t width, int64_t stride)
    : out_channels(a.bottleneck ? 4 * width : width), averages_(a.avg_down && stride != 1) {
  const auto add = [&](nn::Conv2d conv) {
    const std::string number = std::to_string(layers_.size() + 1);
    const int64_t channels = conv.weight.size(0);
    layers_.push_back(
        {child("conv" + number, std::move(conv)), child("bn" + number, nn::BatchNorm2d(channels))});
  };
  const int64_t inner = a.bottleneck ? width * a.base_width / 64 * a.cardinality : width;
  if (a.bottleneck) add(convolution(in, inner, 1));
  add(convolution(a.bottleneck ? inner : in, inner, 3, stride, a.cardinality));
  add(convolution(inner, out_channels, a.bottleneck ? 1 : 3));
  if (stride == 1 && in == out_channels) return;
  // The average takes place 0.
  samples::Group& shortcut = child("downsample", samples::Group());
  shortcut_.emplace(ConvNorm{
      shortcut.child(a.avg_down ? "1" : "0", convolution(in, out_channels, 1, averages_ ? 1 : stride)),
      shortcut.child(a.avg_down ? "2" : "1", nn::BatchNorm2d(out_channels))});
}

Tensor Block::operator()(const Tensor& x) const {
  Tensor residual = x;
  // Repeating an odd side's last pixel makes its average that pixel alone.
  if (averages_)
    residual = avg_pool2d(pad(x, {0, x.size(3) % 2, 0, x.size(2) % 2}, {.mode = PadMode::Replicate}), 2);
  if (shortcut_) residual = shortcut_->norm(shortcut_->conv(residual));
  Tensor y = x;
  for (const ConvNorm& layer : layers_)
    y = layer.norm.with_relu(layer.conv(y), &layer == &layers_.back() ? residual : Tensor());
  return y;
}

ResNet::ResNet(const Architecture& a, int64_t classes) {
  const std::vector<int64_t>& deep = a.deep_stem;
  int64_t channels = deep.empty() ? 64 : deep[2];
  if (deep.empty()) {
    stem_.push_back(
        {child("conv1", convolution(3, channels, 7, 2)), child("bn1", nn::BatchNorm2d(channels))});
  } else {
    samples::Group& stem = child("conv1", samples::Group());
    stem_.push_back(
        {stem.child("0", convolution(3, deep[0], 3, 2)), stem.child("1", nn::BatchNorm2d(deep[0]))});
    stem_.push_back(
        {stem.child("3", convolution(deep[0], deep[1], 3)), stem.child("4", nn::BatchNorm2d(deep[1]))});
    stem_.push_back(
        {stem.child("6", convolution(deep[1], channels, 3)), child("bn1", nn::BatchNorm2d(channels))});
  }
  for (int stage = 0; stage < 4; ++stage) {
    auto& blocks = child("layer" + std::to_string(stage + 1), nn::ModuleList<Block>());
    for (int i = 0; i < a.depths[stage]; ++i) {
      blocks_.push_back(&blocks.append(Block(a, channels, a.channels << stage, stage > 0 && i == 0 ? 2 : 1)));
      channels = blocks_.back()->out_channels;
    }
  }
  fc = &child("fc", nn::Linear(channels, classes));
  to(MemoryFormat::ChannelsLast);
}

Tensor ResNet::operator()(const Tensor& images) const {
  Tensor x = images;
  for (const ConvNorm& layer : stem_) x = layer.norm.with_relu(layer.conv(x));
  x = max_pool2d(x, 3, {.stride = 2, .padding = 1});
  for (const Block* block : blocks_) x = (*block)(x);
  return (*fc)(x.mean({2, 3}));
}

void ResNet::freeze_backbone() {
  freeze();
  fc->unfreeze();
}

}  // namespace resnet
