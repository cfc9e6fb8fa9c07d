#include "common/flags.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <iostream>
#include <sstream>

#include <CLI/CLI.hpp>

namespace samples {

using lockstep::Device;
using lockstep::DType;

namespace {

const std::map<std::string, DType> kPrecisions = {
    {"fp32", DType::F32}, {"fp16", DType::F16}, {"bf16", DType::BF16}};
constexpr const char* kPrecisionNames = "fp32|fp16|bf16";

[[noreturn]] void refuse(const std::string& name, const std::string& expected, const std::string& text) {
  throw lockstep::Error("--" + name + " must be " + expected + ", not '" + text + "'");
}

/// CLI11 would read 010 as octal, and clamp a number that is too large.
template <class T>
bool read_number(const std::string& text, T& value) {
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data(), end, value);
  return parsed.ec == std::errc() && parsed.ptr == end;
}

int64_t read_integer(const std::string& name, const std::string& text, int64_t least) {
  int64_t value = 0;
  if (!read_number(text, value) || value < least)
    refuse(name, "a whole number from " + std::to_string(least) + " to 2^63 - 1", text);
  return value;
}

double read_real(const std::string& name, const std::string& text) {
  double value = 0;
  if (!read_number(text, value) || !std::isfinite(value)) refuse(name, "a finite number", text);
  return value;
}

DType read_precision(const std::string& name, const std::string& text) {
  if (!kPrecisions.contains(text)) refuse(name, "fp32, fp16 or bf16", text);
  return kPrecisions.at(text);
}

}  // namespace

void print_version(const std::string& program) {
  std::cout << program << " (Lockstep " LOCKSTEP_VERSION ")\n";
}

Flags::Flags(std::string program, std::string description)
    : program_(std::move(program)), description_(std::move(description)) {}

void Flags::add(const std::string& name, int64_t& value, const std::string& help, int64_t least) {
  flags_.push_back({name, help, "N", std::to_string(value), [name, least, &value](const std::string& text) {
                      value = read_integer(name, text, least);
                    }});
}

void Flags::add(const std::string& name, double& value, const std::string& help) {
  std::ostringstream shown;
  shown << value;
  flags_.push_back({name, help, "X", shown.str(),
                    [name, &value](const std::string& text) { value = read_real(name, text); }});
}

void Flags::add(const std::string& name, std::optional<int64_t>& value, const std::string& help,
                int64_t least) {
  flags_.push_back({name, help, "N", "", [name, least, &value](const std::string& text) {
                      value = read_integer(name, text, least);
                    }});
}

void Flags::add(const std::string& name, std::optional<double>& value, const std::string& help) {
  flags_.push_back(
      {name, help, "X", "", [name, &value](const std::string& text) { value = read_real(name, text); }});
}

void Flags::add(const std::string& name, std::string& value, const std::string& help,
                const std::vector<std::string>& choices) {
  std::string listed;
  for (const std::string& choice : choices) listed += (listed.empty() ? "" : "|") + choice;
  flags_.push_back({name, help, choices.empty() ? "TEXT" : listed, value,
                    [name, choices, listed, &value](const std::string& text) {
                      if (!choices.empty() && std::ranges::find(choices, text) == choices.end())
                        refuse(name, "one of " + listed, text);
                      value = text;
                    }});
}

void Flags::add(const std::string& name, std::filesystem::path& value, const std::string& help) {
  flags_.push_back({name, help, "PATH", value.string(), [name, &value](const std::string& text) {
                      if (text.empty()) refuse(name, "a path", text);
                      value = text;
                    }});
}

void Flags::add(const std::string& name, bool& value, const std::string& help) {
  flags_.push_back({name, help, "", "", [name, &value](const std::string& text) {
                      value = text == "true" || text == "True" || text == "1";
                      if (!value && text != "false" && text != "False" && text != "0")
                        refuse(name, "true or false", text);
                    }});
}

void Flags::add(const std::string& name, DType& value, const std::string& help) {
  std::string shown;
  for (const auto& [text, dtype] : kPrecisions) {
    if (dtype == value) shown = text;
  }
  flags_.push_back({name, help, kPrecisionNames, shown,
                    [name, &value](const std::string& text) { value = read_precision(name, text); }});
}

void Flags::add(const std::string& name, std::optional<DType>& value, const std::string& help) {
  flags_.push_back({name, help, kPrecisionNames, "",
                    [name, &value](const std::string& text) { value = read_precision(name, text); }});
}

void Flags::add(const std::string& name, std::optional<Device>& value, const std::string& help) {
  flags_.push_back({name, help, "cpu|cuda", "", [&value](const std::string& text) {
                      value = Device(text);
                      if (text == "cuda") value.reset();
                    }});
}

bool Flags::parse(int argc, char** argv) const {
  CLI::App app(description_, program_);
  app.set_version_flag("--version", "", "Print the version and exit");
  std::vector<const CLI::Option*> options;
  for (const Flag& flag : flags_) {
    std::string dashed = "--" + flag.name;
    std::ranges::replace(dashed, '_', '-');
    CLI::Option* option = flag.placeholder.empty() ? app.add_flag(dashed) : app.add_option(dashed);
    option->description(flag.help + (flag.default_text.empty() ? "" : " [" + flag.default_text + "]"));
    options.push_back(option->type_name(flag.placeholder)->take_last());
  }
  std::vector<std::string> reversed;  // as CLI11 wants them
  for (int i = argc - 1; i > 0; --i) {
    std::string& argument = reversed.emplace_back(argv[i]);
    if (argument.starts_with("--"))
      std::replace(argument.begin(), std::ranges::find(argument, '='), '_', '-');
  }
  try {
    app.parse(reversed);
  } catch (const CLI::CallForHelp&) {
    std::cout << app.help();
    return false;
  } catch (const CLI::CallForVersion&) {
    print_version(program_);
    return false;
  } catch (const CLI::ParseError& error) {
    throw lockstep::Error(std::string(error.what()) + "; see --help");
  }
  for (size_t i = 0; i < flags_.size(); ++i) {
    if (options[i]->count() > 0) flags_[i].set(options[i]->results().back());
  }
  return true;
}

int Flags::run(int argc, char** argv, const std::function<int()>& body) const {
  try {
    return parse(argc, argv) ? body() : 0;
  } catch (const std::bad_alloc&) {
    std::cerr << program_ + ": out of memory; use smaller inputs, or raise the memory limit\n";
    return 1;
  } catch (const std::exception& error) {
    // In one write, so that the lines of several ranks do not mix.
    std::cerr << program_ + ": " + error.what() + '\n';
    return 1;
  }
}

}  // namespace samples
