#include <sys/resource.h>

#include <csignal>

#include "base/fail.h"
#include "base/portable.h"
#include "gguf/model.h"
#include "gguf/scratch.h"
#include "hub/cache.h"
#include "hub/digest.h"
#include "hub/mock_hub.h"
#include "hub/selection.h"
#include "model/draft_file.h"

namespace basalt::hub {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr size_t kFileBytes = 100'000;
constexpr const char* kModel = "m-Q4_K_M.gguf";

std::string noise(uint64_t seed) {
  std::string bytes(kFileBytes, '\0');
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<char>(mix_bits(seed * kFileBytes + i));
  return bytes;
}

TEST(Selection, FollowsTheLayoutsOfPublishedRepositories) {
  const std::vector<std::string> models = gguf_models(std::vector<std::string>{
      "BF16/M-BF16-00001-of-00002.gguf", "BF16/M-BF16-00002-of-00002.gguf", "MTP/mtp-M-Q4_K_M.gguf",
      "MTP/mtp-M-shared-Q8_0.gguf", "Q8_0/M-Q8_0-00001-of-00006.gguf", "README.md",
      "UD-Q4_K_XL/M-UD-Q4_K_XL-00001-of-00004.gguf", "imatrix_unsloth.gguf", "mmproj-F16.gguf"});
  EXPECT_EQ(list_quants(models), "BF16, Q8_0, UD-Q4_K_XL");
  EXPECT_EQ(choose_model(models, ""), models[1]);
  EXPECT_EQ(choose_model(models, "q4_k_xl"), models[2]);
  EXPECT_EQ(choose_model(models, "UD-Q4_K_XL"), models[2]);
  for (const char* absent : {"F16", "Q4_K", "Q4_K_M"}) EXPECT_EQ(choose_model(models, absent), "");

  const std::vector<std::string> flat = {"M-MTP-IQ3_S.gguf", "M-MTP-UD-Q4_K_M.gguf", "M-MTP.q4_k_m.gguf"};
  EXPECT_EQ(choose_model(gguf_models(flat), ""), flat[2]);
  EXPECT_EQ(choose_model(std::span(flat).first(1), ""), flat[0]);
}

TEST(Digest, MatchesSha256sumAndGit) {
  EXPECT_EQ(Digest::sha256().add("abc").finish(), "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
  EXPECT_EQ(Digest::git_blob(3).add("abc").finish(), "f2ba8f84ab5c1bce84a7b441cb1959cfc7093b7f");
}

TEST(Settings, FollowTheEnvironment) {
  const ScratchFolder home;
  for (const char* name : {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_TOKEN", "HF_TOKEN_PATH"}) unsetenv(name);
  setenv("HF_HOME", home.path().c_str(), 1);
  setenv("HF_ENDPOINT", "https://mirror.invalid/", 1);
  setenv("HF_HUB_OFFLINE", "True", 1);
  save_file(home / "token", "\xEF\xBB\xBFhf_saved\r\n");
  const Settings settings = Settings::from_environment();
  EXPECT_EQ(settings.cache_folder, home / "hub");
  EXPECT_EQ(settings.endpoint, "https://mirror.invalid");
  EXPECT_EQ(settings.token, "hf_saved");
  EXPECT_TRUE(settings.offline);

  setenv("HF_TOKEN", "hf_given", 1);
  setenv("HF_HUB_CACHE", "elsewhere", 1);
  EXPECT_EQ(Settings::from_environment().token, "hf_given");
  EXPECT_EQ(Settings::from_environment().cache_folder, "elsewhere");
}

class Download : public testing::Test {
 protected:
  Download() {
    settings.endpoint = hub.endpoint();
    settings.cache_folder = cache.path();
    hub.files[kModel] = noise(0);
  }

  std::string fetch(const std::string& quant = "") const {
    return fetch_model("owner/name" + quant, settings, progress);
  }
  std::string error(const std::string& quant = "") const {
    return error_of([&] { fetch(quant); });
  }

  void serve_checkpoint(const std::string& name) {
    hub.files.clear();
    const std::string folder = "tests/data/checkpoints/" + name + "/";
    for (const std::string& file : files_under(folder)) hub.files[file] = contents_of(folder + file);
  }

  std::vector<std::string> ranges() {
    std::vector<std::string> asked;
    for (const MockHub::Request& request : hub.take_requests()) {
      if (request.is_redirected) asked.push_back(request.range);
    }
    return asked;
  }

  void expect_no_model() const {
    Settings offline = settings;
    offline.offline = true;
    EXPECT_THAT(error_of([&] { fetch_model("owner/name", offline, {}); }), HasSubstr("not in the cache"));
  }

  void expect_model() const { EXPECT_TRUE(contents_of(fetch()) == hub.files.at(kModel)); }

  MockHub hub;
  ScratchFolder cache;
  Settings settings;
  ProgressCallback progress;
  std::string repository = cache / "models--owner--name/";
};

TEST_F(Download, FillsTheStandardCache) {
  const std::vector<std::string> parts = {"IQ3_S/é #1-IQ3_S-00001-of-00002.gguf",
                                          "IQ3_S/é #1-IQ3_S-00002-of-00002.gguf"};
  hub.files.insert({{parts[0], "small"}, {parts[1], noise(1)}, {"README.md", "text"}, {"mmproj-IQ3_S.gguf", noise(2)}});
  uint64_t done_bytes = 0;
  progress = [&](const Progress& state) { done_bytes = state.done_bytes; };

  const std::string commit(40, 'a');
  const std::string snapshot = repository + "snapshots/" + commit + "/";
  EXPECT_EQ(fetch(":iq3_s"), snapshot + parts[0]);
  EXPECT_EQ(files_under(snapshot), parts);
  for (const std::string& part : parts) {
    EXPECT_TRUE(contents_of(snapshot + part) == hub.files[part]);
    EXPECT_EQ(fs::read_symlink(snapshot + part).native(), "../../../blobs/" + MockHub::checksum(hub.files[part]));
  }
  EXPECT_EQ(contents_of(repository + "refs/main"), commit);
  EXPECT_EQ(done_bytes, kFileBytes);
}

TEST_F(Download, BringsOneSideFileToWhereTheModelLooks) {
  hub.files = {{"IQ3/m-IQ3_S.gguf", noise(0)},
               {"MTP/mtp-m-BF16.gguf", noise(1)},
               {"MTP/mtp-m-Q8_0.gguf", noise(2)},
               {"MTP/mtp-m-shared-Q4_K_M.gguf", noise(3)},
               {"MTP/mtp-m-shared-Q8_0.gguf", noise(4)}};
  const std::vector<std::string> found = model::find_draft_files(fetch());
  ASSERT_THAT(found, ElementsAre(EndsWith("MTP/mtp-m-shared-Q8_0.gguf")));
  EXPECT_TRUE(contents_of(found[0]) == noise(4));
}

TEST_F(Download, CachedModelNeedsNoRequest) {
  hub.files = {{"m-IQ1_S.gguf", noise(1)}, {"m-Q8_0.gguf", noise(2)}};
  const std::string small = fetch(":IQ1_S");
  hub.commit_digit = 'b';
  const std::string usual = fetch();
  EXPECT_THAT(usual, EndsWith("Q8_0.gguf"));
  hub.take_requests();
  EXPECT_EQ(fetch(), usual);
  EXPECT_EQ(fetch(":IQ1_S"), small);
  EXPECT_THAT(hub.take_requests(), IsEmpty());
}

TEST_F(Download, TokenStaysWithTheEndpoint) {
  hub.files.insert({{"a", ""}, {"b", ""}, {"c", ""}});
  settings.token = "hf_secret";
  fetch();
  const std::vector<MockHub::Request> requests = hub.take_requests();
  ASSERT_EQ(requests.size(), 5);  // The commit, two pages, the file and its redirect.
  for (const auto& request : requests)
    EXPECT_EQ(request.authorization, request.is_redirected ? "" : "Bearer hf_secret");

  settings.token = "hf_secret\r\nX: y";
  EXPECT_THAT(error(":F16"), HasSubstr("token holds a character"));
}

TEST_F(Download, ResumesDroppedConnections) {
  hub.drop_after = 40'000;
  expect_model();
  EXPECT_THAT(ranges(), ElementsAre("", "bytes=40000-", "bytes=80000-"));
}

TEST_F(Download, ResumesInALaterRun) {
  hub.drop_after = 60'000;
  hub.num_downloads = 1;
  EXPECT_THAT(error(), AllOf(HasSubstr(kModel), HasSubstr("HTTP 503")));
  expect_no_model();
  hub.take_requests();
  hub.num_downloads = 1;
  expect_model();
  EXPECT_THAT(ranges(), ElementsAre("bytes=60000-"));
}

TEST_F(Download, StartsOverIfRangesAreIgnored) {
  hub.drop_after = 60'000;
  hub.ignores_ranges = true;
  EXPECT_THAT(error(), HasSubstr("broke off"));
  hub.drop_after = 0;
  expect_model();
}

TEST_F(Download, CancelledSplitModelIsNoModel) {
  hub.files = {{"m-Q4_K_M-00001-of-00002.gguf", noise(1)}, {"m-Q4_K_M-00002-of-00002.gguf", noise(2)}};
  progress = [](const Progress& state) {
    if (state.file.starts_with("m-Q4_K_M-00002")) fail("cancelled");
  };
  EXPECT_EQ(error(), "cancelled");
  expect_no_model();
  progress = {};
  EXPECT_THAT(fetch(), EndsWith("00001-of-00002.gguf"));
}

TEST_F(Download, WrongBytesAreDeleted) {
  hub.corrupts = true;
  EXPECT_THAT(error(), HasSubstr("wrong checksum"));
  hub.corrupts = false;
  hub.claimed_size = "50000";
  EXPECT_THAT(error(), HasSubstr("longer than"));
  EXPECT_THAT(files_under(repository), IsEmpty());
}

TEST_F(Download, NamesAFullDisk) {
  hub.claimed_size = "9000000000000000000";
  EXPECT_THAT(error(), HasSubstr("GB of disk space"));
  hub.claimed_size = "";

  rlimit original{};
  getrlimit(RLIMIT_FSIZE, &original);
  const rlimit small = {kFileBytes / 2, original.rlim_max};
  std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &small);
  const std::string message = error();
  setrlimit(RLIMIT_FSIZE, &original);
  EXPECT_THAT(message, AllOf(HasSubstr(kModel), HasSubstr("File too large")));
  expect_no_model();
  expect_model();
}

TEST_F(Download, WaitsForAnotherProcess) {
  std::optional<FileLock> lock;
  lock.emplace(cache / (".locks/models--owner--name/" + MockHub::checksum(hub.files[kModel]) + ".lock"), "", progress);
  progress = [&](const Progress& state) {
    EXPECT_EQ(state.activity, lock ? "Waiting for" : "Downloading");
    lock.reset();
  };
  expect_model();
}

TEST_F(Download, ExplainsRefusals) {
  for (const auto& [status, advice] : {std::pair{401, "does not exist, or is private or gated"},
                                       {403, "if it is gated"},
                                       {404, "not found"},
                                       {429, "limiting requests"}}) {
    hub.status = status;
    EXPECT_THAT(error(), AllOf(HasSubstr(str("HTTP {}", status)), HasSubstr(advice)));
  }
  hub.status = 401;
  settings.token = "hf_old";
  EXPECT_THAT(error(), HasSubstr("refused the token"));
  EXPECT_THAT(files_under(cache.path()), IsEmpty());
}

TEST_F(Download, NamesWhatTheRepositoryLacks) {
  EXPECT_THAT(error(":Q2_K"), HasSubstr(R"(no "Q2_K" model; it has Q4_K_M)"));
  hub.files = {{"m-00001-of-00002.gguf", noise(1)}};
  EXPECT_THAT(error(), HasSubstr(R"(lacks the file "m-00002-of-00002.gguf")"));
  hub.files = {{"pytorch_model.bin", noise(1)}};
  EXPECT_THAT(error(), HasSubstr("no GGUF model and no model.safetensors"));
}

TEST_F(Download, NamesCannotLeaveTheCache) {
  for (const char* name : {"name", "../name", "owner/..", "owner/name/x", "owner/name?x", "/name"}) {
    EXPECT_THAT(error_of([&] { fetch_model(name, settings, {}); }), HasSubstr("is not a repository"));
  }
  for (const std::string& path : {std::string("../../m.gguf"), std::string("a/../../m.gguf"), cache / "m.gguf"}) {
    hub.files = {{path, noise(1)}};
    EXPECT_THAT(error(), HasSubstr("a plain path inside the repository"));
  }
  hub.commit_digit = '.';
  EXPECT_THAT(error(), HasSubstr("should be a commit"));
  EXPECT_THAT(files_under(cache.path()), IsEmpty());
}

TEST_F(Download, ImportsACheckpointOnce) {
  serve_checkpoint("qwen3moe");
  EXPECT_THAT(error(":Q4_K_M"), HasSubstr("converts to Q8_0, F16, BF16 or F32"));
  const std::string path = fetch();
  const gguf::Model model = gguf::Model::open(path);
  EXPECT_EQ(model.metadata().string("general.name"), "name");
  EXPECT_EQ(model.tensor("blk.0.ffn_up_exps.weight").view.type, Type::kQ8_0);

  hub.take_requests();
  EXPECT_EQ(gguf::Model::open(fetch(":bf16")).tensor("output.weight").view.type, Type::kBF16);
  progress = [](const Progress&) { ADD_FAILURE(); };
  EXPECT_EQ(fetch(), path);
  EXPECT_THAT(hub.take_requests(), IsEmpty());
}

TEST_F(Download, RefusesAForeignCheckpointBeforeItsWeights) {
  serve_checkpoint("llama");
  hub.files["config.json"] = R"({"model_type": "gemma3"})";
  EXPECT_THAT(error(), HasSubstr(R"(model_type is "gemma3")"));
  EXPECT_THAT(ranges(), IsEmpty());
}

}  // namespace
}  // namespace basalt::hub
