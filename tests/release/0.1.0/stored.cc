// Usage: stored write|open run|sweep|state_dicts FOLDER
// `write` leaves unfinished work in FOLDER. `open` finishes the work in FOLDER, does all of it again without
// a break in ./unbroken, and compares the two. `run` takes any number of ranks.

#include <algorithm>
#include <cstring>

#include "expect.h"

using namespace lockstep;
using namespace held;
namespace fs = std::filesystem;

namespace {

constexpr int64_t kStoredSteps = 3;
constexpr int64_t kAllSteps = 8;

Tensor waves(int64_t rows, int64_t columns) {
  return sin(square(arange(1.0, rows * columns + 1))).view({rows, columns});
}

/// Three layers, each with an optimizer of another kind.
struct StoredNet : nn::Module {
  nn::Linear& first = child("first", nn::Linear(3, 4, {.bias = false}));
  nn::BatchNorm1d& norm = child("norm", nn::BatchNorm1d(4));
  nn::Linear& last = child("last", nn::Linear(4, 2));
  optim::Adam adam{first.parameters(),
                   {.lr = 0.05, .schedule = {.decay = optim::Decay::Cosine, .total_steps = 20}}};
  optim::SGD sgd{norm.parameters(), {.lr = 0.05, .momentum = 0.9}};
  optim::Adafactor adafactor{last.parameters(), {.beta1 = 0.5}};

  StoredNet() {
    for (const Tensor& weight : parameters()) {
      const NoGrad no_grad;
      weight.copy_(waves(1, weight.numel()).view(weight.shape()));
    }
  }
  Tensor loss_on(const Tensor& x) const { return mse_loss(last(tanh(norm(first(x)))), x.slice(1, 0, 2)); }
  std::map<std::string, StateDict> states() const {
    return {{"model", state_dict()},
            {"adam", adam.state_dict()},
            {"sgd", sgd.state_dict()},
            {"adafactor", adafactor.state_dict()}};
  }
};

using States = std::map<std::string, StateDict>;

void expect_same_states(const States& actual, const States& expected) {
  for (const auto& [name, state] : expected) {
    for (const auto& [key, value] : state) {
      const int before = failures;
      expect_alike(actual.at(name).at(key), value);
      if (failures > before) std::cerr << "  in " << name << ": " << key << '\n';
    }
  }
}

/// Trains with an accelerator from the save in `folder`, which must be of step `from`, or from the start.
States train_with_saves(const dist::ProcessGroup& group, const fs::path& folder, int64_t from, int64_t to) {
  // F16 brings a loss scale. Without autocast the sums are in f32, so that processors agree closely.
  training::Accelerator accelerator({.precision = DType::F16,
                                     .seed = 1,
                                     .device = Device(),
                                     .group = group,
                                     .scaler = {.init_scale = 4, .growth_interval = 2}});
  StoredNet net;
  data::DataLoader loader(data::TensorDataset({waves(40, 3)}), {.batch_size = 4, .shuffle = true});
  optim::ReduceLROnPlateau plateau(net.sgd, {.factor = 0.5, .patience = 1});
  training::Metric mean_loss(group);
  training::JsonLinesTracker lines(folder);
  training::TensorBoardTracker board(folder);
  Generator noise(2);
  int64_t count = 0;
  double sum = 0;
  std::string note;
  Tensor average = zeros({2});
  accelerator.prepare("model", net);
  accelerator.prepare("adam", net.adam);
  accelerator.prepare("sgd", net.sgd);
  accelerator.prepare("adafactor", net.adafactor);
  accelerator.prepare("loader", loader);
  accelerator.prepare("plateau", plateau);
  accelerator.prepare("mean_loss", mean_loss);
  accelerator.prepare("lines", lines);
  accelerator.prepare("board", board);
  accelerator.prepare("noise", noise);
  accelerator.prepare("count", count);
  accelerator.prepare("sum", sum);
  accelerator.prepare("note", note);
  accelerator.prepare("average", average);
  if (from > 0) {
    accelerator.load_state(folder / "checkpoints");
  } else {
    accelerator.log_config({{"lr", 0.05}, {"layers", int64_t{3}}, {"name", "held"}, {"shuffle", true}});
    accelerator.log_image("weights", net.first.weight.detach());
    accelerator.log_text("note", "grüße");
  }
  expect(accelerator.steps() == from);

  while (accelerator.steps() < to) {
    Tensor x = loader.next()[0] + rand({4, 3});
    const GeneratorGuard guard(noise);
    x = x + rand({4, 3});
    const Tensor loss = net.loss_on(x);
    accelerator.backward(loss);
    accelerator.step(net.adam, net.sgd, net.adafactor);
    plateau.step(static_cast<double>(++count));
    mean_loss.add(loss);
    sum += 0.5;
    note += "x";
    average += net.last.bias.detach();
    accelerator.log({{"loss", loss}});
  }
  accelerator.save_state(folder / "checkpoints");
  accelerator.end_training();
  expect(count == to && sum == 0.5 * to && std::ssize(note) == to);

  States states = net.states();
  // A save has rank 0's running statistics only.
  if (group.rank() > 0)
    std::erase_if(states["model"], [](const auto& entry) { return mentions(entry.first, "running"); });
  states["loader"] = loader.state_dict();
  states["plateau"] = plateau.state_dict();
  states["rest"] = {
      {"scale", accelerator.loss_scale()}, {"average", average}, {"loss", tensor(mean_loss.compute())}};
  return states;
}

/// The contents of the only event file in `folder`.
std::string events_in(const fs::path& folder) {
  std::vector<fs::path> found;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    if (mentions(entry.path().filename(), "tfevents")) found.push_back(entry.path());
  }
  expect(found.size() == 1, "not one event file in " + folder.string());
  return contents_of(found.at(0));
}

// A record is a length of 8 bytes, a checksum of 4, the data, and another checksum.
int64_t count_events(const std::string& events) {
  int64_t count = 0;
  size_t position = 0;
  for (uint64_t length = 0; position + 8 <= events.size(); position += 16 + length, ++count) {
    std::memcpy(&length, events.data() + position, 8);
  }
  expect(position == events.size(), "a torn event");
  return count;
}

int64_t count_lines(const std::string& text) { return std::count(text.begin(), text.end(), '\n'); }

void open_stored_run(const dist::ProcessGroup& group, const fs::path& folder) {
  const std::string old_lines = contents_of(folder / "metrics.jsonl");
  const std::string old_events = events_in(folder);
  group.barrier();
  const States resumed = train_with_saves(group, folder, kStoredSteps, kAllSteps);
  expect_same_states(resumed, train_with_saves(group, "unbroken", 0, kAllSteps));
  if (group.rank() > 0) return;

  const std::string lines = contents_of(folder / "metrics.jsonl");
  const std::string events = events_in(folder);
  expect(lines.starts_with(old_lines) &&
         count_lines(lines) == count_lines(old_lines) + kAllSteps - kStoredSteps);
  expect(events.starts_with(old_events) &&
         count_events(events) == count_events(old_events) + kAllSteps - kStoredSteps);
  expect(!fs::is_empty(folder / "metrics-images"));

  // A run that starts afresh moves both logs aside whole.
  training::JsonLinesTracker json_tracker(folder);
  training::TensorBoardTracker board_tracker(folder);
  for (training::Tracker* tracker : std::vector<training::Tracker*>{&json_tracker, &board_tracker}) {
    tracker->log(0, {{"loss", 1}});
    tracker->flush();
  }
  int kept = 0;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    if (!entry.is_regular_file() || !mentions(entry.path(), "previous-")) continue;
    const std::string contents = contents_of(entry.path());
    kept += contents == lines || contents == events ? 1 : 0;
  }
  expect(kept == 2, "an old log was lost");
}

/// Returns the ranking, and adds the numbers of the trials that ran to `ran`.
std::vector<training::TrialResult> sweep_to(const fs::path& folder, int64_t count,
                                            std::vector<int64_t>& ran) {
  std::ofstream("sweep.yaml")
      << "method: random\nmetric: {name: loss, goal: minimize}\nparameters:\n"
         "  lr: {distribution: log_uniform_values, min: 1e-4, max: 1}\n"
         "  layers: {min: 1, max: 9}\n  kind: {values: [a, b]}\n  bias: {value: true}\n";
  const auto function = [&](const training::Trial& trial, const dist::ProcessGroup& /*group*/) {
    ran.push_back(trial.number);
    training::JsonLinesTracker(trial.folder).log_config(trial.config);
    if (trial.number == 1) throw Error("this trial fails");
    return training::TrialMetrics{{"loss", trial.get<double>("lr") + trial.get<double>("layers")},
                                  {"gap", NAN}};
  };
  return training::run_sweep("sweep.yaml", folder, function,
                             {.count = count, .seed = 4, .context = {{"data", "v1"}}, .file = nullptr});
}

void open_stored_sweep(const fs::path& folder) {
  const std::string old_trials = contents_of(folder / "trials.jsonl");
  std::vector<int64_t> ran;
  const auto resumed = sweep_to(folder, 6, ran);
  expect(ran == std::vector<int64_t>{3, 4, 5} &&
         contents_of(folder / "trials.jsonl").starts_with(old_trials));
  const auto unbroken = sweep_to("unbroken", 6, ran);
  expect(resumed.size() == 6 && unbroken.size() == 6);
  for (size_t i = 0; i < unbroken.size(); ++i) {
    const training::TrialResult& a = resumed.at(i);
    const training::TrialResult& b = unbroken[i];
    expect(a.trial.number == b.trial.number && a.trial.seed == 4 && exists(a.trial.folder / "metrics.jsonl"));
    expect(is_near(a.trial.get<double>("lr"), b.trial.get<double>("lr")));
    for (const char* name : {"layers", "kind", "bias"})
      expect(a.trial.config.at(name) == b.trial.config.at(name), name);
    if (a.trial.number == 1) {
      expect(mentions(a.error, "this trial fails"));
    } else {
      expect(is_near(a.metrics.at("loss"), b.metrics.at("loss")) && std::isnan(a.metrics.at("gap")));
    }
  }
}

/// Trains without an accelerator from the state dicts in `folder`, which are of step `from`, or from the
/// start.
States train_with_state_dicts(const fs::path& folder, int64_t from, int64_t to) {
  StoredNet net;
  optim::AdamW adamw(net.first.parameters());
  amp::GradScaler scaler({.init_scale = 4, .growth_interval = 2});
  data::DataLoader loader(data::TensorDataset({waves(40, 3)}), {.batch_size = 4, .shuffle = true});
  optim::ReduceLROnPlateau plateau(net.sgd, {.factor = 0.5, .patience = 1});
  training::Metric mean_loss{dist::ProcessGroup()};
  Generator noise(2);
  const auto each_part = [&](const auto& visit) {
    visit("model", net);
    visit("adam", net.adam);
    visit("adamw", adamw);
    visit("sgd", net.sgd);
    visit("adafactor", net.adafactor);
    visit("scaler", scaler);
    visit("loader", loader);
    visit("plateau", plateau);
    visit("metric", mean_loss);
    visit("generator", noise);
  };
  if (from > 0) {
    each_part([&](const std::string& name, auto& part) {
      part.load_state_dict(load_safetensors(folder / (name + ".safetensors")));
    });
  }
  const GeneratorGuard guard(noise);
  for (int64_t i = from; i < to; ++i) {
    const Tensor loss = net.loss_on(loader.next()[0] + rand({4, 3}));
    scaler.backward(loss);
    optim::Optimizer& in_turn = i % 2 == 0 ? static_cast<optim::Optimizer&>(net.adam) : adamw;
    scaler.step(in_turn, net.sgd, net.adafactor);
    net.zero_grad();
    plateau.step(static_cast<double>(i));
    mean_loss.add(loss);
  }
  States states;
  each_part([&](const std::string& name, auto& part) { states[name] = part.state_dict(); });
  return states;
}

StateDict every_dtype() {
  StateDict state;
  for (const DType dtype :
       {DType::Bool, DType::U8, DType::I32, DType::I64, DType::F16, DType::BF16, DType::F32, DType::F64}) {
    state[printed(dtype)] = arange(6).view({2, 3}).to(dtype);
  }
  return state;
}

void write_state_dicts(const fs::path& folder) {
  create_directories(folder);
  for (const auto& [name, state] : train_with_state_dicts(folder, 0, kStoredSteps))
    save_safetensors(state, folder / (name + ".safetensors"));
  save_safetensors(every_dtype(), folder / "dtypes.safetensors", {{"format", "pt"}});
}

void open_state_dicts(const fs::path& folder) {
  expect_same_states(train_with_state_dicts(folder, kStoredSteps, kAllSteps),
                     train_with_state_dicts({}, 0, kAllSteps));
  const StateDict loaded = load_safetensors(folder / "dtypes.safetensors");
  expect_same_states({{"dtypes", loaded}}, {{"dtypes", every_dtype()}});
  for (const auto& [name, value] : loaded) expect(printed(value.dtype()) == name);
}

}  // namespace

int main(int argc, char** argv) {
  return status_of([&] {
    const std::string task = argc == 4 ? std::string(argv[1]) + " " + argv[2] : "";
    const fs::path folder = argv[argc - 1];
    std::vector<int64_t> ran;
    if (task == "write run") {
      train_with_saves(dist::init_process_group(), folder, 0, kStoredSteps);
    } else if (task == "open run") {
      open_stored_run(dist::init_process_group(), folder);
    } else if (task == "write sweep") {
      sweep_to(folder, 3, ran);
    } else if (task == "open sweep") {
      open_stored_sweep(folder);
    } else if (task == "write state_dicts") {
      write_state_dicts(folder);
    } else if (task == "open state_dicts") {
      open_state_dicts(folder);
    } else {
      throw Error("usage: stored write|open run|sweep|state_dicts FOLDER");
    }
  });
}
