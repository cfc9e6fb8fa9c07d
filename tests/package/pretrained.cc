// Uses what needs further packages: a tokenizer, and the image decoders.

#include <lockstep/hub.h>

int main() {
  using namespace lockstep;
  data::save_image(ones({3, 2, 2}), "white.png");
  const bool is_white = (data::read_image("white.png") == 255).all().item<bool>();
  return is_white && hub::Tokenizer().encode("a") == std::vector<int64_t>{'a'} ? 0 : 1;
}
