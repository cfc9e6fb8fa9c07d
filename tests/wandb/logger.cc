// Logs what the samples never do, for wandb_test.py. Usage: wandb_logger awkward|on_demand

#include <iostream>
#include <limits>

#include <lockstep/lockstep.h>

using namespace lockstep;
using namespace std::chrono_literals;

namespace {

/// Ends by an exception.
void log_awkward_things() {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const std::string odd = std::string("../a \"b\"\\\n*[é\xff") + '\0';
  training::WandbTracker tracker({.project = "awkward",
                                  .entity = "team",
                                  .name = "'); raise SystemExit #",
                                  .group = "group é",
                                  .tags = {"a,b", "c\"d"},
                                  .mode = "offline"});
  tracker.log_config({{"lr", 0.1}, {"layers", 6}, {"_wandb", true}, {"data", "wandb-artifact://a/b/c:v0"}});
  tracker.log(5,
              {{"nan", std::numeric_limits<double>::quiet_NaN()}, {"low", -kInfinity}, {"third", 1.0 / 3}});
  tracker.log(2, {{odd, 1}, {"", 2}, {"_step", 3}, {"global_step", 4}, {"a.b", 5}, {"a", 6}});
  tracker.log_image(6, odd, arange(6).view({2, 3}) / 5);
  tracker.log_text(7, std::string(300, 'n'), "<script>é\xff</script>\n");
  tracker.log_config({{"lr", 0.2}, {odd, odd}, {"seed", std::numeric_limits<int64_t>::max()}});
  throw Error("the end");
}

/// Logs a number for each line of input, or 120 MiB of text for the line "flood", and then prints a line.
void log_on_demand() {
  training::WandbTracker tracker({.project = "on_demand", .finish_timeout = 3s});
  tracker.start();
  std::cout << "started" << std::endl;
  int64_t step = 0;
  for (std::string line; std::getline(std::cin, line); std::cout << "logged" << std::endl) {
    if (line != "flood") tracker.log(++step, {{"x", 1}});
    for (int i = 0; line == "flood" && i < 120; ++i)
      tracker.log_text(++step, "text", std::string(1 << 20, 'x'));
  }
  std::cout << "lost " << tracker.finish() << std::endl;
}

}  // namespace

int main(int argc, char** argv) {
  try {
    argc > 1 && std::string(argv[1]) == "awkward" ? log_awkward_things() : log_on_demand();
  } catch (const Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
