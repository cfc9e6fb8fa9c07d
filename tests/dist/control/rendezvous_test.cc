// How ranks find each other. Most ranks here are threads, each with a group of its own.
#include <csignal>
#include <filesystem>
#include <future>
#include <thread>

#include <lockstep/dist/control/job.h>
#include <lockstep/dist/control/listener.h>
#include <lockstep/kernels/runtime/fail.h>

#include "support/ranks.h"
#include "support/support.h"

namespace lockstep::test {
namespace {

using namespace detail;
using dist::ProcessGroupOptions;
using dist::Seconds;

constexpr Seconds kPatience{120};

class Rendezvous : public testing::Test {
 protected:
  void SetUp() override {
    if (device().is_cuda()) GTEST_SKIP() << "it uses no GPU";
  }

  ProcessGroupOptions options(int rank, int world_size = 2) const {
    return {.timeout = kPatience,
            .world_size = world_size,
            .rank = rank,
            .master_addr = master_.host,
            .master_port = master_.port,
            .token = "secret"};
  }

  /// Gives the sum of the ranks' numbers.
  static std::future<int> start(const ProcessGroupOptions& options) {
    return std::async(std::launch::async, [options] {
      const Tensor x = full({}, *options.rank);
      dist::init_process_group(options).all_reduce(x);
      return x.item<int>();
    });
  }

  /// Connects as soon as rank 0 listens.
  FileDescriptor knock() const {
    for (const Deadline deadline = after(kPatience); Clock::now() < deadline;) {
      if (FileDescriptor socket = connect_to(master_, deadline)) return socket;
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
    fail("rank 0 does not listen");
  }

  /// Whether rank 0 hangs up on someone who sends these bytes.
  bool is_shown_out(const std::string& bytes) const {
    Link link(knock());
    send(link.socket().get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
    return !link.await(after(kPatience)) && !link.is_open();
  }

  static Arrival next_arrival(Listener& listener) {
    for (const Deadline deadline = after(kPatience); Clock::now() < deadline;) {
      std::vector<Arrival> arrivals = listener.admit(deadline);
      if (!arrivals.empty()) return std::move(arrivals.front());
    }
    fail("no rank has come");
  }

  /// Plays rank 0 for the first rank that comes, and returns the link to it.
  static Link give_addresses(Listener& master, const std::vector<Endpoint>& peers) {
    Arrival arrival = next_arrival(master);
    arrival.link.send({Message::Kind::Welcome});
    Link link(connect_to({"127.0.0.1", static_cast<int>(arrival.hello.number(3))}, after(kPatience)));
    link.send({Message::Kind::Hello, {"secret", "0"}});
    Message addresses{Message::Kind::Addresses};
    for (const Endpoint& peer : peers)
      addresses.fields.insert(addresses.fields.end(), {peer.host, std::to_string(peer.port)});
    link.send(addresses);
    return link;
  }

  FileDescriptor reserved_ = bind_to({{"127.0.0.1", 0}});
  Endpoint master_ = local_endpoint(reserved_);
};

std::string words(const std::vector<uint32_t>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(uint32_t)};
}

TEST_F(Rendezvous, ShrugsOffAStrangersBytesSilenceAndOversizedMessage) {
  std::future<int> master = start(options(0));
  std::vector<Link> silent;
  silent.reserve(80);
  for (int i = 0; i < 80; ++i) silent.emplace_back(knock());
  const auto hello = static_cast<uint32_t>(Message::Kind::Hello);
  EXPECT_TRUE(is_shown_out("GET / HTTP/1.1\r\n\r\n"));
  EXPECT_TRUE(is_shown_out(words({hello, UINT32_MAX})));
  EXPECT_TRUE(is_shown_out(words({hello, Link::kUntrustedLimit + 1})));
  EXPECT_TRUE(is_shown_out(words({hello, 8, 500, 0})));  // a field longer than its message
  EXPECT_TRUE(is_shown_out(words({static_cast<uint32_t>(Message::Kind::Failure), 0})));
  knock();
  const FileDescriptor unfinished = knock();
  send(unfinished.get(), words({hello, 100}).data(), 8, MSG_NOSIGNAL);

  // The one who has been silent for longest has made room.
  EXPECT_FALSE(silent.front().await(after(kPatience)));
  EXPECT_FALSE(silent.front().is_open());
  EXPECT_EQ(start(options(1)).get(), 1);
  EXPECT_EQ(master.get(), 1);
}

TEST_F(Rendezvous, TurnsAwayAnotherJobsRankAndGoesOn) {
  std::future<int> master = start(options(0));
  for (const char* token : {"", "secreT", "secret2"}) {
    ProcessGroupOptions foreign = options(1);
    foreign.token = token;
    EXPECT_TRUE(throws([&] { start(foreign).get(); }, {"another job", "LOCKSTEP_TOKEN"}));
  }
  EXPECT_EQ(start(options(1)).get(), 1);
  EXPECT_EQ(master.get(), 1);
}

TEST_F(Rendezvous, ListensOnlyOnTheGivenAddressAndOnlyUntilAllHaveCome) {
  auto master = std::async(std::launch::async, [&] { return dist::init_process_group(options(0)); });
  knock();
  // This would fail if rank 0 listened on every address.
  EXPECT_NO_THROW(listen_on({{"127.0.0.2", master_.port}}));
  const dist::ProcessGroup other = dist::init_process_group(options(1));
  const dist::ProcessGroup first = master.get();
  EXPECT_NO_THROW(listen_on({master_}));
}

TEST_F(Rendezvous, RanksThatDisagreeOnTheJobAllFail) {
  std::future<int> master = start(options(0));
  const std::vector<std::string> sizes{"rank 1 was started with a world size of 3, but rank 0 with 2"};
  EXPECT_TRUE(throws([&] { start(options(1, 3)).get(); }, sizes));
  EXPECT_TRUE(throws([&] { master.get(); }, sizes));

  for (std::array ranks{start(options(0, 3)), start(options(1, 3)), start(options(1, 3))}; auto& rank : ranks)
    EXPECT_TRUE(throws([&] { rank.get(); }, {"two processes claim to be rank 1"}));
}

TEST_F(Rendezvous, NamesARankThatDiesWhileTheOthersAreStarting) {
  std::future<int> master = start(options(0, 3));
  {
    Link dying(knock());
    dying.send({Message::Kind::Hello, {"secret", "1", "3", "0"}});
    ASSERT_TRUE(dying.await(after(kPatience)));
  }
  EXPECT_TRUE(throws([&] { start(options(2, 3)).get(); }, {"^rank 1 died"}));
  EXPECT_TRUE(throws([&] { master.get(); }, {"^rank 1 died"}));
}

TEST_F(Rendezvous, TellsARankThatItCannotCallBackWhenThatAsks) {
  std::future<int> master = start(options(0));
  const auto say_hello = [&](const char* state) {
    Link link(knock());
    link.send({Message::Kind::Hello, {"secret", "1", "2", "0", state}});
    return link.await(after(kPatience)).value().text(0);
  };
  say_hello("");
  EXPECT_NE(say_hello("waiting").find("cannot be reached at"), std::string::npos);
  EXPECT_TRUE(throws([&] { master.get(); }, {"^rank 1", "cannot be reached at"}));
}

TEST_F(Rendezvous, NamesARankZeroThatDiesWhileTheOthersWait) {
  std::optional<Listener> listener(std::in_place, "secret", listen_on({master_}));
  std::future<int> waiting = start(options(1, 3));
  next_arrival(*listener).link.send({Message::Kind::Welcome});
  listener.reset();
  EXPECT_TRUE(throws([&] { waiting.get(); }, {"^rank 0 died while the others were starting"}));
}

TEST_F(Rendezvous, BlamesAPeerThatDoesNotConnectOnlyIfRankZeroHasToldItWhere) {
  for (const bool has_told_all : {false, true}) {
    std::optional<Listener> master(std::in_place, "secret", listen_on({master_}));
    ProcessGroupOptions impatient = options(1, 3);
    impatient.timeout = Seconds(2);
    std::future<int> waiting = start(impatient);
    const Link link = give_addresses(*master, {{}, {}});
    if (has_told_all) master.reset();
    EXPECT_TRUE(
        throws([&] { waiting.get(); }, {has_told_all ? "^rank 2 did not connect" : "^rank 0 stalled"}));
  }
}

TEST_F(Rendezvous, DoesNotBlameAPeerThatHangsUpBecauseAnotherRankDied) {
  Listener master("secret", listen_on({master_}));
  Listener first("secret", listen_on({{"127.0.0.1", 0}}));
  Listener parent("secret", listen_on({{"127.0.0.1", 0}}));
  std::future<int> last = start(options(3, 4));
  Link link = give_addresses(master, {{}, first.endpoint(), parent.endpoint()});
  // The parent hangs up once rank 3 is waiting for it, and the cause comes a little later from rank 0.
  ASSERT_TRUE(next_arrival(parent).link.await(after(kPatience)));
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  link.send({Message::Kind::Failure, {"rank 1 died", "1"}});
  EXPECT_TRUE(throws([&] { last.get(); }, {"^rank 1 died"}));
}

TEST_F(Rendezvous, SaysWhatIsWrongWithTheMastersPort) {
  ProcessGroupOptions hasty = options(1);
  hasty.timeout = Seconds(0.1);
  EXPECT_TRUE(throws([&] { start(hasty).get(); }, {"^rank 0 never started", concat(master_), "refused"}));
  hasty.rank = 0;
  EXPECT_TRUE(throws([&] { start(hasty).get(); }, {"^rank 1 never started", concat(master_)}));

  const FileDescriptor another_program = listen_on({master_});
  EXPECT_TRUE(throws([&] { start(hasty).get(); }, {"^init_process_group: cannot listen", "LOCKSTEP_PORT"}));
  hasty.rank = 1;
  EXPECT_TRUE(throws([&] { start(hasty).get(); }, {"^rank 0 never started", "does not answer"}));
}

TEST_F(Rendezvous, GroupsComeAndGoWithoutATraceInTheProcess) {
  on_processes(3, [](int /*rank*/) {
    const int64_t descriptors = count_entries("/proc/self/fd");
    const int64_t threads = count_entries("/proc/self/task");
    const auto sigpipe = std::signal(SIGPIPE, SIG_DFL);
    for (int round = 0; round < 10; ++round) {
      const dist::ProcessGroup first = dist::init_process_group();
      const dist::ProcessGroup second = dist::init_process_group();
      const Tensor x = ones({3});
      second.all_reduce(x);
      first.all_reduce(x);
      EXPECT_TRUE(equals(x, {9, 9, 9}));
      sigset_t blocked;
      pthread_sigmask(SIG_SETMASK, nullptr, &blocked);
      EXPECT_FALSE(sigismember(&blocked, SIGPIPE) || sigismember(&blocked, SIGINT));
    }
    EXPECT_EQ(std::signal(SIGPIPE, sigpipe), SIG_DFL);
    EXPECT_EQ(count_entries("/proc/self/fd"), descriptors);
    // The system lists a thread for a moment after it has been joined.
    for (const Deadline end = after(kPatience);
         count_entries("/proc/self/task") > threads && Clock::now() < end;)
      std::this_thread::yield();
    EXPECT_EQ(count_entries("/proc/self/task"), threads);
  });
}

/// The job of a process with just these variables.
Job job_in(std::vector<const char*> variables, const ProcessGroupOptions& options = {}) {
  variables.push_back(nullptr);
  const std::unique_ptr<char*, void (*)(char**)> original(environ, [](char** saved) { environ = saved; });
  environ = const_cast<char**>(variables.data());
  return describe_job(options);
}

std::string summary(const Job& job) {
  return concat(job.rank, '/', job.world_size, " local ", job.local_rank, " at ", job.master_addr, ':',
                job.master_port, " with ", job.token);
}

TEST(Job, ComesFromTheInnermostLaunchersVariablesUnlessOptionsAreGiven) {
  EXPECT_EQ(job_in({}).world_size, 1);
  EXPECT_EQ(job_in({}).timeout.count(), 300);
  EXPECT_EQ(job_in({"LOCKSTEP_TIMEOUT=2.5"}).timeout.count(), 2.5);

  std::vector<const char*> variables{"SLURM_PROCID=5", "SLURM_NTASKS=8", "SLURM_LOCALID=1", "SLURM_JOB_ID=70",
                                     "SLURM_STEP_ID=2"};
  EXPECT_EQ(summary(job_in(variables)), "5/8 local 1 at 127.0.0.1:29500 with 70/2/");
  variables.insert(variables.end(),
                   {"OMPI_COMM_WORLD_RANK=3", "OMPI_COMM_WORLD_SIZE=4", "OMPI_COMM_WORLD_LOCAL_RANK=0",
                    "PMIX_NAMESPACE=9", "MASTER_ADDR=first", "MASTER_PORT=4000"});
  EXPECT_EQ(summary(job_in(variables)), "3/4 local 0 at first:4000 with 9/");
  variables.insert(variables.end(), {"RANK=1", "WORLD_SIZE=2", "LOCAL_RANK=1", "TORCHELASTIC_RUN_ID=run",
                                     "TORCHELASTIC_USE_AGENT_STORE=True"});
  EXPECT_EQ(summary(job_in(variables)), "1/2 local 1 at first:58505 with run/");
  variables.insert(variables.end(), {"LOCKSTEP_PORT=5000", "LOCKSTEP_TOKEN=secret"});
  EXPECT_EQ(summary(job_in(variables)), "1/2 local 1 at first:5000 with secret");
  EXPECT_EQ(summary(job_in(variables, {Seconds(1), 7, 6, 2, "second", 6000, "word"})),
            "6/7 local 2 at second:6000 with word");
  EXPECT_EQ(job_in(variables, {.world_size = 1}).rank, 0);
}

TEST(Job, IsRecognisedUnderMpichAlsoWithinSlurm) {
  std::vector<const char*> variables{"PMI_RANK=2", "PMI_SIZE=4"};
  EXPECT_EQ(summary(job_in(variables)), "2/4 local 2 at 127.0.0.1:29500 with ");
  // As srun sets them, and then as mpiexec does within its step.
  variables.insert(variables.end(),
                   {"SLURM_PROCID=2", "SLURM_NTASKS=9", "SLURM_STEP_NUM_TASKS=4", "SLURM_LOCALID=0"});
  EXPECT_EQ(summary(job_in(variables)), "2/4 local 0 at 127.0.0.1:29500 with ");
  variables.push_back("MPI_LOCALRANKID=1");
  EXPECT_EQ(summary(job_in(variables)), "2/4 local 1 at 127.0.0.1:29500 with ");
  variables.push_back("MPI_LOCALNRANKS=2");
  EXPECT_TRUE(throws([&] { job_in(variables); }, {"set MASTER_ADDR"}));
  EXPECT_EQ(job_in({"MV2_COMM_WORLD_RANK=1", "MV2_COMM_WORLD_SIZE=3"}).world_size, 3);
}

TEST(Job, OfASchedulersOnlyTaskIsAGroupOfOne) {
  EXPECT_EQ(job_in({"SLURM_PROCID=0", "SLURM_JOB_ID=7"}).world_size, 1);
  EXPECT_EQ(job_in({"SLURM_PROCID=0", "SLURM_JOB_ID=7", "SLURM_NTASKS=4"}).world_size, 1);
  EXPECT_EQ(job_in({"SLURM_PROCID=0", "SLURM_NTASKS=4", "SLURM_STEP_ID=4294967290"}).world_size, 1);
  EXPECT_EQ(
      job_in({"SLURM_PROCID=0", "SLURM_NTASKS=4", "SLURM_STEP_ID=0", "SLURM_STEP_NUM_TASKS=1"}).world_size,
      1);
  EXPECT_EQ(job_in({"SLURM_PROCID=0", "SLURM_NTASKS=4", "SLURM_STEP_NUM_TASKS=4"}).world_size, 4);
  EXPECT_EQ(job_in({"SLURM_PROCID=0", "SLURM_STEP_ID=0"}).world_size, 1);
  EXPECT_EQ(job_in({"SLURM_PROCID=0", "SLURM_NTASKS=2", "SLURM_STEP_ID=batch"}).world_size, 1);
  EXPECT_EQ(job_in({"PMI_RANK=0"}).world_size, 1);
  EXPECT_NE(stderr_of([] { job_in({"SLURM_PROCID=0", "SLURM_NTASKS=2"}); }).find("with srun"),
            std::string::npos);
}

TEST(Job, UnderAnUnknownLauncherIsRefused) {
  EXPECT_TRUE(throws([] { job_in({"PALS_RANKID=3"}); }, {"PALS_RANKID is 3", "set RANK"}));
  EXPECT_TRUE(
      throws([] { job_in({"SLURM_PROCID=0", "SLURM_NTASKS=4", "PMIX_RANK=2"}); }, {"PMIX_RANK is 2"}));
  EXPECT_NE(stderr_of([] { job_in({"PMIX_RANK=0"}); }).find("runs alone"), std::string::npos);
  EXPECT_EQ(job_in({"PMIX_RANK=1", "RANK=1", "WORLD_SIZE=2"}).rank, 1);
}

TEST(Job, UnderTorchrunStaysClearOfTheNeighbouringJobsPorts) {
  const auto port_for = [](const char* master_port) {
    return job_in({"RANK=0", "WORLD_SIZE=2", "TORCHELASTIC_USE_AGENT_STORE=True", master_port}).master_port;
  };
  EXPECT_EQ(port_for("MASTER_PORT=29500"), 19493);
  EXPECT_EQ(port_for("MASTER_PORT=29501"), 19494);
}

TEST(Job, RefusesVariablesThatMakeNoSense) {
  const auto refuses = [](const std::vector<const char*>& variables, const std::string& text) {
    return throws([&] { job_in(variables); }, {"^init_process_group", text});
  };
  EXPECT_TRUE(refuses({"RANK=0"}, "set WORLD_SIZE"));
  EXPECT_TRUE(refuses({"WORLD_SIZE=2"}, "set RANK"));
  EXPECT_TRUE(refuses({"RANK=1x", "WORLD_SIZE=2"}, "RANK is '1x'"));
  EXPECT_TRUE(refuses({"RANK=2", "WORLD_SIZE=2"}, "the rank is 2"));
  EXPECT_TRUE(refuses({"RANK=0", "WORLD_SIZE=0"}, "the world size is 0"));
  EXPECT_TRUE(refuses({"RANK=0", "WORLD_SIZE=2", "LOCAL_RANK=-1"}, "the local rank is -1"));
  EXPECT_TRUE(refuses({"RANK=0", "WORLD_SIZE=2", "MASTER_PORT=65536"}, "MASTER_PORT is 65536"));
  EXPECT_TRUE(refuses({"RANK=0", "WORLD_SIZE=2", "LOCAL_WORLD_SIZE=1"}, "set MASTER_ADDR"));
  EXPECT_TRUE(refuses({"SLURM_PROCID=0", "SLURM_NTASKS=2", "SLURM_STEP_NUM_NODES=2"}, "set MASTER_ADDR"));
  EXPECT_TRUE(refuses({"LOCKSTEP_TIMEOUT=0"}, "timeout is 0"));
  EXPECT_TRUE(refuses({"LOCKSTEP_TIMEOUT=inf"}, "timeout is inf"));
  const std::string token = "LOCKSTEP_TOKEN=" + std::string(257, 'x');
  EXPECT_TRUE(refuses({"RANK=0", "WORLD_SIZE=2", token.c_str()}, "at most 256"));
}

}  // namespace
}  // namespace lockstep::test
