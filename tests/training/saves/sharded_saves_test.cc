// An accelerator with `shard_optimizer`: through faults, and into and out of saves.
#include <csignal>

#include "data/file_test.h"
#include "dist/replicas/replicas.h"

namespace lockstep::test {
namespace {

/// fp16 with accumulation, weights, clipping, a tied and an unused parameter, and a joint step of a rule that
/// is cut into pieces with one that is shared out by tensor.
class ShardedRun {
 public:
  ShardedRun(Group group, bool sharded)
      : accelerator({.precision = F16,
                     .accumulation_steps = 2,
                     .seed = 3,
                     .device = device(),
                     .group = group,
                     .data_parallel = {.shard_optimizer = sharded},
                     .scaler = {.init_scale = 256}}) {
    accelerator.prepare("model", model_);
    accelerator.prepare("adam", adam_);
    accelerator.prepare("adafactor", adafactor_);
  }

  /// The last rank overflows in step 1.
  void train_until(int64_t steps) {
    const int rank = accelerator.process_index();
    while (accelerator.steps() < steps) {
      const auto autocast = accelerator.autocast();
      const bool overflows = accelerator.steps() == 1 && rank + 1 == accelerator.num_processes();
      for (int i = 0; i < 2; ++i) {
        Tensor y = model_.head(tanh(model_.wide(randn({2, 130}, on_device())).slice(1, 0, 6)));
        if (rank == 0) y = model_.tied(y);
        accelerator.backward(square(y.to(F32)).mean() * (overflows ? kInf : 1), {.weight = 1 + rank + i});
      }
      const bool must_skip = accelerator.steps() == 1;
      EXPECT_EQ(accelerator.step(adam_, adafactor_).skipped.item<bool>(), must_skip);
    }
  }

  StateDict state() const {
    StateDict all{{"scale", accelerator.loss_scale().to(Device::cpu())}};
    int number = 0;
    for (const StateDict& part : {model_.state_dict(), adam_.state_dict(), adafactor_.state_dict()}) {
      ++number;
      for (const auto& [name, value] : part)
        all[std::to_string(number) + name] = value.to(Device::cpu()).clone();
    }
    return all;
  }

  training::Accelerator accelerator;

 private:
  struct Model : nn::Module {
    nn::Linear& wide = child("wide", nn::Linear(130, 260));  // two chunks and a part
    nn::Linear& head = child("head", nn::Linear(6, 6));
    nn::Linear& tied = child("tied", nn::Linear(6, 6));
    nn::Linear& unused = child("unused", nn::Linear(2, 2));
    Model() { tied.weight = head.weight; }
  } model_;
  optim::AdamW adam_{{model_.wide.weight, model_.wide.bias, model_.tied.bias, model_.unused.weight},
                     {.lr = 0.01, .max_grad_norm = 0.1}};
  optim::Adafactor adafactor_{model_.head.parameters(), {.beta1 = 0.5}};
};

TEST(ShardedSaves, ARunMatchesAPlainOneThroughAnOverflowAKillAndAResume) {
  for (const int world_size : {2, 3, 4}) {
    const std::string folder = shared_folder() + "/" + std::to_string(world_size);
    const auto until_killed = [&](int rank) {
      ShardedRun run(dist::init_process_group(), true);
      run.train_until(3);
      run.accelerator.save_state(folder);
      if (rank == 1) raise(SIGKILL);
      EXPECT_TRUE(throws<dist::CommunicationError>([&] { run.train_until(4); }, {"^rank 1 died"}));
    };
    on_processes(world_size, until_killed, 1);
    on_ranks(world_size, [&](Group group) {
      StateDict expected;
      {
        ShardedRun plain(group, false);
        plain.train_until(4);
        expected = plain.state();
      }
      ShardedRun resumed(group, true);
      resumed.accelerator.load_state(folder);
      resumed.train_until(4);
      EXPECT_TRUE(identical(resumed.state(), expected));
      EXPECT_EQ(resumed.accelerator.loss_scale().item(), 128);
    });
  }
}

TEST(ShardedSaves, HaveThePlainOnesBytesAndLoadAtAnyWorldSize) {
  const std::filesystem::path folder = shared_folder();
  on_ranks(3, [&](Group group) {
    for (const bool sharded : {false, true}) {
      ShardedRun run(group, sharded);
      run.train_until(1);
      run.accelerator.save_state(folder / (sharded ? "sharded" : "plain"));
    }
    // The manifest has each file's checksum.
    const char* manifest = "save-000001/manifest.json";
    EXPECT_EQ(read_file(folder / "sharded" / manifest), read_file(folder / "plain" / manifest));
  });
  for (const int world_size : {1, 2, 4}) {
    on_ranks(world_size, [&](Group group) {
      const auto resume = [&](bool sharded) {
        ShardedRun run(group, sharded);
        run.accelerator.load_state(folder / "sharded");
        // State that has been loaded but not yet moved to its owners is saved too.
        run.accelerator.load_state(
            run.accelerator.save_state(folder / std::to_string(2 * world_size + sharded)));
        run.train_until(3);
        return run.state();
      };
      const StateDict plain = resume(false);
      EXPECT_TRUE(identical(resume(true), plain));
    });
  }
}

TEST(ShardedSaves, AFullDiskIsTheErrorOnAllRanksAndTheRunGoesOn) {
  if (device().is_cuda()) GTEST_SKIP() << "a limit on file sizes would also hit NCCL's shared memory";
  on_ranks(2, [](Group group) {
    ShardedRun run(group, true);
    run.train_until(1);
    const StateDict before = run.state();
    {
      std::optional<FullDisk> full;
      if (group.rank() == 0) full.emplace(200'000);  // room for one of the wide moments
      EXPECT_TRUE(throws([&] { run.accelerator.save_state(shared_folder()); }, {"adam.safetensors"}));
    }
    run.accelerator.load_state(run.accelerator.save_state(shared_folder()));
    EXPECT_TRUE(identical(run.state(), before));
  });
}

TEST(ShardedSaves, NoRankHoldsAllTheStateWhileItSavesOrLoads) {
  if (device().is_cuda()) GTEST_SKIP() << "the emulator is too slow for millions of parameters";
  on_ranks(4, [](Group group) {
    constexpr int64_t kLayers = 16;
    constexpr int64_t kLayerBytes = int64_t{4} * 256 * 256;
    training::Accelerator accelerator(
        {.device = device(), .group = group, .data_parallel = {.shard_optimizer = true}});
    nn::Sequential model;
    for (int i = 0; i < kLayers; ++i) model.append(nn::Linear(256, 256, {.bias = false}));
    optim::AdamW adam(model.parameters());
    accelerator.prepare("model", model);
    accelerator.prepare("adam", adam);
    accelerator.backward(model(ones({1, 256})).sum());
    accelerator.step(adam);
    const auto layers_needed_by = [](const std::function<void()>& call) {
      reset_peak_memory_stats(device());
      const int64_t before = memory_stats(device()).live_bytes;
      call();
      return (memory_stats(device()).peak_bytes - before) / kLayerBytes;
    };
    // The state is as large as 32 layers. A load also reads the model, and keeps the old share until it ends.
    EXPECT_LE(layers_needed_by([&] { accelerator.save_state(shared_folder()); }), 3);
    EXPECT_LE(layers_needed_by([&] { accelerator.load_state(shared_folder()); }),
              kLayers + 2 * kLayers / 4 + 1);
  });
}

TEST(ShardedSaves, ACheckpointOfTheFirstReleaseLoadsIntoAShardedRun) {
  on_ranks(3, [](Group group) {
    const auto resume = [&](bool sharded) {
      training::Accelerator accelerator({.precision = F16,
                                         .device = device(),
                                         .group = group,
                                         .data_parallel = {.shard_optimizer = sharded}});
      struct Stored : nn::Module {
        nn::Linear& first = child("first", nn::Linear(3, 4, {.bias = false}));
        nn::BatchNorm1d& norm = child("norm", nn::BatchNorm1d(4));
        nn::Linear& last = child("last", nn::Linear(4, 2));
      } net;
      optim::Adam adam(net.first.parameters(), {.lr = 0.05});
      optim::SGD sgd(net.norm.parameters(), {.lr = 0.05, .momentum = 0.9});
      optim::Adafactor adafactor(net.last.parameters(), {.beta1 = 0.5});
      data::DataLoader loader(data::TensorDataset({linspace(-1, 1, 120).view({40, 3})}),
                              {.batch_size = 4, .shuffle = true, .seed = 1});
      optim::ReduceLROnPlateau plateau(sgd);
      training::Metric mean_loss(group);
      Generator noise(2);
      int64_t count = 0;
      double sum = 0;
      std::string note;
      Tensor average;
      const auto prepare = [&](const std::vector<std::string>& names, auto&... objects) {
        auto name = names.begin();
        (accelerator.prepare(*name++, objects), ...);
      };
      prepare({"model", "adam", "sgd", "adafactor", "loader", "plateau", "mean_loss", "noise", "count", "sum",
               "note", "average"},
              net, adam, sgd, adafactor, loader, plateau, mean_loss, noise, count, sum, note, average);
      const std::string folder = LOCKSTEP_TEST_DIR "/release/0.1.0/stored/two_ranks/checkpoints";
      stderr_of([&] { accelerator.load_state(folder); });
      const StateDict saved = load_safetensors(folder + "/save-000001/adam.safetensors");
      EXPECT_TRUE(identical(adam.state_dict().at("0.exp_avg").to(Device::cpu()),
                            saved.at("model/first.weight/exp_avg")));
      accelerator.backward(square(net.last(net.norm(net.first(loader.next()[0])))).mean());
      accelerator.step(adam, sgd, adafactor);
      return flat_weights(net);
    };
    const Tensor plain = resume(false);
    EXPECT_TRUE(identical(resume(true), plain));
  });
}

}  // namespace
}  // namespace lockstep::test
