#include <cstdlib>
#include <thread>

#include <fcntl.h>
#include <gmock/gmock.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "support/support.h"

namespace lockstep::test {
namespace {

using testing::MatchesRegex;
using training::ProgressBar;

/// Closes `file`, and returns all that arrived at its other end.
std::string drain(std::FILE* file, int other_end) {
  std::fclose(file);
  std::string text;
  for (char byte = 0; ::read(other_end, &byte, 1) == 1;) text += byte;
  close(other_end);
  return text;
}

std::string through_pipe(const std::function<void(std::FILE*)>& show) {
  int ends[2] = {};
  EXPECT_EQ(pipe(ends), 0);
  std::FILE* file = fdopen(ends[1], "w");
  show(file);
  return drain(file, ends[0]);
}

/// The terminal turns each "\n" into "\r\n".
std::string on_terminal(uint16_t columns, const std::function<void(std::FILE*)>& show,
                        const char* kind = "xterm") {
  setenv("TERM", kind, 1);
  const int terminal = posix_openpt(O_RDWR | O_NOCTTY);
  if (terminal < 0 || unlockpt(terminal) != 0) return "there is no pseudo-terminal";
  const winsize size = {.ws_row = 24, .ws_col = columns, .ws_xpixel = 0, .ws_ypixel = 0};
  EXPECT_EQ(ioctl(terminal, TIOCSWINSZ, &size), 0);
  std::FILE* file = fdopen(open(ptsname(terminal), O_WRONLY | O_NOCTTY), "w");
  show(file);
  return drain(file, terminal);
}

void show_half_done(std::FILE* file) {
  ProgressBar bar(2, {.desc = "époque", .file = file});
  bar.set_postfix({{"loss", 0.5}});
  bar.update();
}

TEST(ProgressBar, PrintsOnlyTheFirstAndLastLineOfAShortLoopToAPipe) {
  const std::string text = through_pipe([](std::FILE* file) {
    ProgressBar bar(1000, {.desc = "train", .file = file, .min_interval = 3600});
    for (int i = 0; i < 1000; ++i) bar.update();
    bar.close();
  });
  EXPECT_THAT(text, MatchesRegex("train: 1/1000, [^\n]* left\ntrain: 1000/1000, [^\n]*, took [0-9:]+\n"));
}

TEST(ProgressBar, EstimatesTheTimeLeftFromTheRate) {
  const std::string text = through_pipe([](std::FILE* file) {
    ProgressBar bar(100001, {.file = file});
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    bar.update();
  });
  std::istringstream line(text.substr(text.find(' ')));
  double rate = 0;
  double hours = 0;
  double minutes = 0;
  char colon = 0;
  std::string unit;
  ASSERT_TRUE(line >> rate >> unit >> hours >> colon >> minutes) << text;
  if (unit == "s/it,") rate = 1 / rate;
  EXPECT_LE(rate, 20);
  EXPECT_NEAR((hours * 60 + minutes) * 60 * rate, 100000, 2000) << text;
}

TEST(ProgressBar, ShowsNumbersAndTensors) {
  const std::string text = through_pipe([](std::FILE* file) {
    ProgressBar bar(1, {.file = file});
    bar.set_postfix({{"loss", leaf({-1.23456})}, {"scale", 65536}, {"lr", 1e-5}, {"norm", -kNan}});
    bar.update();
  });
  EXPECT_THAT(text, testing::EndsWith(", loss=-1.23 scale=65536 lr=1e-05 norm=nan\n"));
}

TEST(ProgressBar, ReadsATensorOnlyWhenALineIsDueAndClosesWithTheLatestState) {
  const std::string text = through_pipe([](std::FILE* file) {
    ProgressBar bar(10, {.file = file, .min_interval = 3600});
    bar.update();
    const Tensor loss = vec({1});
    bar.set_postfix({{"loss", loss}});
    bar.update(3);
    loss.fill_(2);
    bar.close();
    bar.close();
  });
  EXPECT_THAT(text, MatchesRegex("1/10, [^\n]*\n4/10, [^\n]* loss=2\n"));
}

TEST(ProgressBar, RedrawsOneLineOnATerminal) {
  const std::string text = on_terminal(200, [](std::FILE* file) {
    ProgressBar bar(2, {.file = file});
    bar.update();
    bar.update();
  });
  EXPECT_THAT(text, MatchesRegex("\r1/2 \\[#{15}\\.{15}\\] [^\r\n]*\r2/2 \\[#{30}\\] [^\r\n]*\r\n"));
}

TEST(ProgressBar, FitsAnyWidthAndEndsItsLineWhenDestroyed) {
  for (uint16_t columns : {1, 2, 10, 30, 50, 60}) {
    const std::string text = on_terminal(columns, show_half_done);
    ASSERT_THAT(text, testing::EndsWith("\033[K\r\n"));
    const std::string line = text.substr(1, text.find('\033') - 1);
    // "é" has two bytes and one column.
    EXPECT_LT(line.size() - (line.starts_with("é") ? 1 : 0), columns) << line;
  }
  EXPECT_THAT(on_terminal(60, show_half_done), testing::HasSubstr("loss=0.5"));
}

TEST(ProgressBar, PrintsPlainLinesOnADumbTerminal) {
  EXPECT_THAT(on_terminal(80, show_half_done, "dumb"), testing::StartsWith("époque: 1/2, "));
}

TEST(ProgressBar, RefusesBadArguments) {
  EXPECT_TRUE(throws([] { ProgressBar(-1); }, {"^ProgressBar", "-1"}));
  EXPECT_TRUE(throws([] { ProgressBar(1, {.min_interval = -1}); }, {"min_interval"}));
  ProgressBar bar(1, {.file = nullptr});
  EXPECT_TRUE(throws([&] { bar.update(-1); }, {"-1"}));
  EXPECT_TRUE(throws([&] { bar.set_postfix({{"loss", vec({1, 2})}}); }, {"'loss'", "[2]"}));
  EXPECT_TRUE(throws([&] { bar.set_postfix({{"loss", Tensor()}}); }, {"'loss'", "undefined"}));
}

}  // namespace
}  // namespace lockstep::test
