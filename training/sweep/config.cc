#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include <lockstep/training/sweep/beta.h>
#include <lockstep/training/sweep/config.h>
#include <lockstep/training/sweep/structured.h>

namespace lockstep::detail {
namespace {

using Names = std::vector<std::string>;
using Kind = SweepParameter::Kind;
using Scale = SweepParameter::Scale;

constexpr size_t kMaxParameters = 256;
constexpr size_t kMaxValues = 4096;
constexpr double kMaxBands = 100;
/// Up to here a double holds every integer.
constexpr double kMaxInteger = 0x1p52;

bool contains(const Names& names, const std::string& name) { return std::ranges::count(names, name) > 0; }

std::string listed(const Names& names) {
  std::string text;
  for (const std::string& name : names) text += (text.empty() ? "" : ", ") + name;
  return text;
}

std::string shown(const YamlNode& node) {
  if (node.kind == YamlNode::Kind::Scalar) return (node.quoted ? "the string " : "") + excerpt(node.text);
  return node.kind == YamlNode::Kind::Null ? "empty" : node.kind == YamlNode::Kind::List ? "a list" : "a map";
}

class ConfigReader {
 public:
  ConfigReader(const std::filesystem::path& path, const training::SweepOptions& options)
      : file_("run_sweep", path, 1), options_(options) {}

  SweepConfig read() {
    const YamlNode root = parse_yaml(file_);
    if (root.kind == YamlNode::Kind::Null) file_.refuse("it is empty");
    // The second list only tells W&B where to run and how to show the sweep.
    check_keys(root, "the configuration", {"method", "metric", "parameters", "run_cap", "early_terminate"},
               {"program", "command", "name", "description", "project", "entity", "controller", "apiVersion",
                "kind", "job", "image_uri"});
    config_.method = keyword(required(root, "the configuration", "method"), {"grid", "random", "bayes"});
    if (const YamlNode* metric = root.find("metric")) {
      read_metric(*metric);
    } else if (config_.method == "bayes") {
      refuse(*root.find("method"), "the method bayes needs a 'metric' with a 'name' and a 'goal'");
    } else if (!options_.metrics.empty()) {
      config_.metric = options_.metrics[0];
    }
    if (const YamlNode* cap = root.find("run_cap")) {
      config_.run_cap = static_cast<int64_t>(integer(*cap));
      if (config_.run_cap < 1) refuse(*cap, "'run_cap' must be at least 1, but is ", cap->text);
    }
    if (const YamlNode* rule = root.find("early_terminate")) read_early_terminate(*rule);
    read_parameters(required(root, "the configuration", "parameters"), "");
    std::ranges::sort(config_.parameters, {}, &SweepParameter::name);
    return config_;
  }

 private:
  template <class... Parts>
  [[noreturn]] void refuse(const YamlNode& node, const Parts&... parts) const {
    file_.refuse_line(node.line, parts...);
  }

  void check_keys(const YamlNode& map, const std::string& what, const Names& known,
                  const Names& ignored = {}) const {
    if (map.kind != YamlNode::Kind::Map)
      refuse(map, what, " must be a map with keys such as '", known[0], "', but is ", shown(map));
    for (const YamlNode& item : map.items) {
      if (!contains(known, item.key) && !contains(ignored, item.key))
        refuse(item, "the key ", excerpt(item.key), " is not supported in ", what, ", which takes ",
               listed(known));
    }
  }

  const YamlNode& required(const YamlNode& map, const std::string& what, const char* key) const {
    const YamlNode* found = map.find(key);
    if (found == nullptr) refuse(map, what, " lacks the key '", key, "'");
    return *found;
  }

  std::string keyword(const YamlNode& node, const Names& choices) const {
    std::string word = lowercase(trim(node.text));
    if (!contains(choices, word))
      refuse(node, "'", node.key, "' is ", shown(node), ", which is not supported; use one of ",
             listed(choices));
    return word;
  }

  double number(const YamlNode& node, const std::string& key = {}) const {
    const std::optional<double> value = as_number(node.value());
    if (!value || !std::isfinite(*value))
      refuse(node, "'", key.empty() ? node.key : key, "' must be a finite number, but is ", shown(node));
    return *value;
  }

  double integer(const YamlNode& node) const {
    const double value = number(node);
    if (value != std::floor(value) || std::abs(value) > kMaxInteger)
      refuse(node, "'", node.key, "' must be a whole number of at most 2^52, but is ", shown(node));
    return value;
  }

  void read_metric(const YamlNode& metric) {
    // Trials run one at a time, so none is running while the next is chosen.
    check_keys(metric, "'metric'", {"name", "goal", "target", "impute"}, {"impute_while_running"});
    const YamlNode& name = required(metric, "'metric'", "name");
    if (name.text.empty()) refuse(name, "the metric's 'name' must be a name, but is ", shown(name));
    if (!options_.metrics.empty() && !contains(options_.metrics, name.text))
      refuse(name, "the metric ", excerpt(name.text), " is not reported; trials report ",
             listed(options_.metrics));
    config_.metric = name.text;
    if (const YamlNode* goal = metric.find("goal"))
      config_.maximize = keyword(*goal, {"minimize", "maximize"}) == "maximize";
    if (const YamlNode* target = metric.find("target")) config_.target = number(*target);
    const YamlNode* impute = metric.find("impute");
    if (impute != nullptr && keyword(*impute, {"worst", "best", "latest"}) != "worst" &&
        config_.method == "bayes")
      config_.warnings.emplace_back(
          "'impute' is ignored; bayes takes a failed trial to be as bad as the worst");
  }

  void read_early_terminate(const YamlNode& node) {
    const std::string what = "'early_terminate'";
    check_keys(node, what, {"type", "min_iter", "max_iter", "s", "eta", "strict"});
    keyword(required(node, what, "type"), {"hyperband"});
    if (config_.metric.empty()) refuse(node, what, " needs a 'metric' to compare trials by");
    Hyperband& rule = config_.early_terminate.emplace();
    if (const YamlNode* eta = node.find("eta")) {
      rule.eta = number(*eta);
      if (rule.eta <= 1) refuse(*eta, "'eta' must be above 1, but is ", eta->text);
    }
    if (const YamlNode* strict = node.find("strict")) {
      const Setting value = strict->value();
      if (!std::holds_alternative<bool>(value))
        refuse(*strict, "'strict' must be true or false, but is ", shown(*strict));
      rule.strict = std::get<bool>(value);
    }
    const YamlNode* min_iter = node.find("min_iter");
    const YamlNode* max_iter = node.find("max_iter");
    const YamlNode* s = node.find("s");
    // As in W&B, max_iter wins if both forms are given.
    if (max_iter != nullptr && s != nullptr) {
      const double count = integer(*s);
      if (count < 1 || count > kMaxBands)
        refuse(*s, "'s' must be from 1 to ", kMaxBands, ", but is ", s->text);
      rule.count_down_from(integer(*max_iter), static_cast<int64_t>(count));
      if (rule.bands.empty())
        refuse(*max_iter, "'max_iter' must be at least 'eta', which is ", rule.eta, ", but is ",
               max_iter->text);
    } else if (min_iter != nullptr) {
      if (integer(*min_iter) < 1) refuse(*min_iter, "'min_iter' must be at least 1, but is ", min_iter->text);
      rule.count_up_from(integer(*min_iter));
      if (max_iter != nullptr || s != nullptr)
        config_.warnings.push_back(what + " goes by 'min_iter' alone, unless it has both 'max_iter' and 's'");
    } else {
      refuse(node, what, " needs 'min_iter', or 'max_iter' and 's'");
    }
  }

  void read_parameters(const YamlNode& map, const std::string& prefix) {
    if (map.kind != YamlNode::Kind::Map || map.items.empty())
      refuse(map, "'parameters' must be a map of at least one parameter");
    for (const YamlNode& node : map.items) {
      const std::string name = prefix + node.key;
      const std::string what = "the parameter " + excerpt(name);
      if (const YamlNode* nested = node.find("parameters")) {
        check_keys(node, what, {"parameters"});
        read_parameters(*nested, name + ".");
        continue;
      }
      if (config_.parameters.size() == kMaxParameters)
        refuse(node, "there are more than ", kMaxParameters, " parameters");
      SweepParameter parameter = read_parameter(node, what);
      parameter.name = name;
      claim_names(node, parameter);
      if (config_.method == "grid" && parameter.grid_size() == 0) {
        refuse(node, what,
               " cannot be in a grid, which takes 'value', 'values' without 'probabilities', "
               "int_uniform and q_uniform; list its values, or use the method random or bayes");
      }
      config_.parameters.push_back(std::move(parameter));
    }
  }

  /// Checks the names under which trials get a parameter: its own, and those of the entries of its maps.
  void claim_names(const YamlNode& node, const SweepParameter& parameter) {
    std::set<std::string> names = {parameter.name};
    try {
      for (const Setting& value : parameter.values) {
        for (const auto& [name, entry] : unpack({{parameter.name, value}})) names.insert(name);
      }
    } catch (const Error& error) {
      refuse(node, error.what());
    }
    const Names& known = options_.parameters;
    for (const std::string& name : names) {
      if (!claimed_.insert(name).second) refuse(node, "the parameter ", excerpt(name), " is given twice");
      // A program may take a map whole, or entry by entry.
      const auto covers = [&](const std::string& other) {
        return other == name ||
               (names.contains(other) && (name.starts_with(other + ".") || other.starts_with(name + ".")));
      };
      if (!known.empty() && std::ranges::none_of(known, covers))
        refuse(node, "the parameter ", excerpt(name), " is not known; trials take ", listed(known));
    }
  }

  std::string distribution(const YamlNode& node, const std::string& what) const {
    check_keys(
        node, what,
        {"value", "values", "probabilities", "distribution", "min", "max", "q", "mu", "sigma", "a", "b"});
    if (const YamlNode* given = node.find("distribution")) {
      return keyword(*given, {"constant", "categorical", "categorical_w_probabilities", "int_uniform",
                              "uniform", "q_uniform", "log_uniform", "log_uniform_values", "q_log_uniform",
                              "q_log_uniform_values", "inv_log_uniform", "inv_log_uniform_values", "normal",
                              "q_normal", "log_normal", "q_log_normal", "beta", "q_beta"});
    }
    if (node.find("values") != nullptr) return "categorical";
    if (node.find("value") != nullptr) return "constant";
    if (node.find("min") == nullptr && node.find("max") == nullptr)
      refuse(node, what, " needs 'value', 'values', 'min' and 'max', or a 'distribution'");
    const auto is_integer = [&](const char* key) {
      return std::holds_alternative<int64_t>(required(node, what, key).value());
    };
    return is_integer("min") && is_integer("max") ? "int_uniform" : "uniform";
  }

  SweepParameter read_parameter(const YamlNode& node, const std::string& what) {
    const std::string name = distribution(node, what);
    const std::string where = what + " (" + name + ")";
    if (name == "constant") {
      check_keys(node, where, {"value"}, {"distribution"});
      return {.values = {read_setting(file_, required(node, what, "value"), what)}};
    }
    if (name.starts_with("categorical")) {
      check_keys(node, where, {"values", "probabilities"}, {"distribution"});
      return read_values(node, what);
    }
    const bool normal = name.ends_with("normal");
    const bool beta = name.ends_with("beta");
    Names keys = normal ? Names{"mu", "sigma"} : beta ? Names{"a", "b"} : Names{"min", "max"};
    if (name.starts_with("q_")) keys.emplace_back("q");
    check_keys(node, where, keys, {"distribution"});

    SweepParameter parameter;
    parameter.kind = normal                  ? Kind::Normal
                     : beta                  ? Kind::Beta
                     : name == "int_uniform" ? Kind::Integers
                                             : Kind::Uniform;
    if (name.find("log_") != std::string::npos)
      parameter.scale = name.starts_with("inv_") ? Scale::InverseExp : Scale::Exp;
    if (normal) {
      const YamlNode* mu = node.find("mu");
      const YamlNode* sigma = node.find("sigma");
      parameter.first = mu != nullptr ? number(*mu) : 0;
      parameter.second = sigma != nullptr ? number(*sigma) : 1;
      if (parameter.second < 0) refuse(node, "'sigma' of ", what, " must not be negative");
    } else if (beta) {
      parameter.first = beta_shape(node.find("a"), what);
      parameter.second = beta_shape(node.find("b"), what);
    } else {
      read_range(node, what, name, parameter);
    }
    // Before rounding, which could overflow an integer.
    const double reach =
        std::max(std::abs(*as_number(parameter.quantile(0))), std::abs(*as_number(parameter.quantile(1))));
    double step = 1;
    if (name.starts_with("q_")) {
      const YamlNode* q = node.find("q");
      if (q != nullptr) step = number(*q);
      if (step <= 0) refuse(node, "'q' of ", what, " must be positive");
      parameter.q = q != nullptr ? q->value() : Setting(1.0);
    }
    if (!std::isfinite(reach / step) ||
        (parameter.q && std::holds_alternative<int64_t>(*parameter.q) && reach > 0x1p61)) {
      refuse(node, where, " can take values that overflow",
             name.ends_with("log_uniform")
                 ? "; its 'min' and 'max' are logarithms, unlike those of " + name + "_values"
                 : "");
    }
    return parameter;
  }

  double beta_shape(const YamlNode* node, const std::string& what) const {
    if (node == nullptr) return 1;
    const double shape = number(*node);
    if (shape < kMinBetaShape || shape > kMaxBetaShape)
      refuse(*node, "'", node->key, "' of ", what, " must be from ", kMinBetaShape, " to ", kMaxBetaShape,
             ", but is ", node->text);
    return shape;
  }

  void read_range(const YamlNode& node, const std::string& what, const std::string& name,
                  SweepParameter& parameter) {
    const YamlNode& min = required(node, what, "min");
    const YamlNode& max = required(node, what, "max");
    const double low = parameter.kind == Kind::Integers ? integer(min) : number(min);
    const double high = parameter.kind == Kind::Integers ? integer(max) : number(max);
    if (low > high)
      refuse(min, "'min' of ", what, " is ", min.text, ", which is above its 'max' of ", max.text);
    parameter.first = low;
    parameter.second = high;
    if (name.ends_with("_values")) {
      if (low <= 0) refuse(min, "'min' of ", what, " must be positive for ", name, ", but is ", min.text);
      const bool inverse = parameter.scale == Scale::InverseExp;
      parameter.first = inverse ? -std::log(high) : std::log(low);
      parameter.second = inverse ? -std::log(low) : std::log(high);
    } else if (name == "log_uniform" && low > 0 && high <= 1) {
      config_.warnings.push_back(concat(what, " will lie between exp(", min.text, ") and exp(", max.text,
                                        "); log_uniform_values takes the bounds themselves"));
    }
  }

  SweepParameter read_values(const YamlNode& node, const std::string& what) const {
    const YamlNode& values = required(node, what, "values");
    if (values.kind != YamlNode::Kind::List || values.items.empty() || values.items.size() > kMaxValues)
      refuse(values, "'values' of ", what, " must be a list of 1 to ", kMaxValues, " values, such as [1, 2]");
    SweepParameter parameter;
    for (const YamlNode& item : values.items) {
      Setting value = read_setting(file_, item, what);
      // A grid visits each combination once, while in a draw a repeated value is more likely.
      if (config_.method != "grid" || std::ranges::count(parameter.values, value) == 0)
        parameter.values.push_back(std::move(value));
    }
    if (const YamlNode* list = node.find("probabilities")) {
      std::vector<double>& probabilities = parameter.probabilities;
      for (const YamlNode& item : list->items) probabilities.push_back(number(item, "probabilities"));
      if (list->kind != YamlNode::Kind::List || probabilities.size() != values.items.size() ||
          std::ranges::min(probabilities) < 0 ||
          std::abs(std::accumulate(probabilities.begin(), probabilities.end(), 0.0) - 1) > 1e-4) {
        refuse(*list, "'probabilities' of ", what,
               " must list one for each value, none negative, that sum to 1");
      }
    }
    return parameter;
  }

  TextFile file_;
  const training::SweepOptions& options_;
  SweepConfig config_;
  std::set<std::string> claimed_;
};

}  // namespace

std::optional<double> SweepConfig::cost(const training::TrialResult& result) const {
  const auto found = result.metrics.find(metric);
  if (!result.error.empty() || found == result.metrics.end() || !std::isfinite(found->second)) return {};
  return maximize ? -found->second : found->second;
}

SweepConfig read_sweep_config(const std::filesystem::path& path, const training::SweepOptions& options) {
  return ConfigReader(path, options).read();
}

}  // namespace lockstep::detail
