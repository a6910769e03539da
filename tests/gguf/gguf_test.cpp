#include <unistd.h>

#include <array>
#include <cstring>

#include "base/portable.h"
#include "gguf/scratch.h"
#include "gguf/writer.h"

namespace basalt::gguf {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;

std::string_view bytes_of(const Tensor& tensor) {
  return {reinterpret_cast<const char*>(tensor.view.data), tensor.view.size_bytes()};
}

void add_random(Model& model, const std::string& name, Type type, const std::vector<int64_t>& shape) {
  Tensor tensor = make_tensor(name, type, shape);
  const auto data = std::make_shared<std::vector<std::byte>>(tensor.view.size_bytes());
  fill_random_blocks(type, model.tensors().size(), 1, *data);
  tensor.view.data = data->data();
  model.add(std::move(tensor), data);
}

Model small_model() {
  Model model;
  Metadata& metadata = model.metadata();
  metadata.set("name", "Näme");
  metadata.set("small", int8_t{-3});
  metadata.set("wide", std::vector<uint64_t>{23703573157769, ~uint64_t{0}});
  metadata.set("real", 0.25F);
  metadata.set("flag", true);
  metadata.set("words", std::vector<std::string>{"a", "", "b\nc"});
  add_random(model, "first", Type::kQ8_0, {32, 3});
  add_random(model, "gains", Type::kF32, {5});
  add_random(model, "stack", Type::kQ2_0, {64, 2, 3});
  return model;
}

void expect_same(const Model& actual, const Model& expected) {
  for (const auto& [key, value] : expected.metadata().entries()) {
    ASSERT_TRUE(actual.metadata().contains(key));
    EXPECT_EQ(actual.metadata().entries().at(key).bytes, value.bytes);
  }
  ASSERT_EQ(actual.tensors().size(), expected.tensors().size());
  for (const Tensor& tensor : expected.tensors()) {
    const Tensor& other = actual.tensor(tensor.name);
    EXPECT_TRUE(other.shape == tensor.shape && other.view.type == tensor.view.type) << tensor.name;
    EXPECT_TRUE(bytes_of(other) == bytes_of(tensor)) << tensor.name;
  }
}

class Gguf : public testing::Test {
 protected:
  Gguf() { write(path, model); }

  std::string error_with(const std::string& contents) const {
    save_file(path, contents);
    return error_of([&] { Model::open(path); });
  }

  // The file, with a number written `offset` bytes after the start of `landmark`.
  template <class T>
  std::string error_with(std::string_view landmark, size_t offset, T number) const {
    write(path, model);
    std::string contents = contents_of(path);
    std::memcpy(&contents[contents.find(landmark) + offset], &number, sizeof number);
    return error_with(contents);
  }

  ScratchFolder folder;
  std::string path = folder / "model.gguf";
  Model model = small_model();
};

TEST_F(Gguf, ReadsWhatWasWritten) {
  const Model read = Model::open(path);
  expect_same(read, model);
  const Metadata& metadata = read.metadata();
  EXPECT_EQ(metadata.string("name"), "Näme");
  EXPECT_EQ(metadata.integer("small"), -3);
  EXPECT_EQ(metadata.real("small"), -3);
  EXPECT_EQ(metadata.real("real"), 0.25);
  EXPECT_EQ(metadata.integer("absent", 7), 7);
  EXPECT_TRUE(metadata.flag("flag", false));
  EXPECT_THAT(metadata.integers("wide"), ElementsAre(23703573157769, -1));
  EXPECT_THAT(metadata.strings("words"), ElementsAre("a", "", "b\nc"));
  EXPECT_EQ(read.tensor("stack").view.count, 3);
}

TEST_F(Gguf, WritesTheTensorsOfAnotherWritersFileUnchanged) {
  const Model original = Model::open("tests/data/golden/llama.gguf");
  EXPECT_EQ(original.metadata().integer("llama.embedding_length"), 192);
  write(path, original);
  expect_same(Model::open(path), original);
}

TEST_F(Gguf, GettersNameTheKey) {
  const Metadata& metadata = model.metadata();
  EXPECT_THAT(error_of([&] { metadata.integer("absent"); }), HasSubstr("lacks the key absent"));
  EXPECT_THAT(error_of([&] { metadata.integer("real", 0); }), HasSubstr("real should be an integer, but is 0.25"));
  EXPECT_THAT(error_of([&] { metadata.string("words"); }), HasSubstr(R"(a string, but is ["a", "", "b\nc"])"));
  EXPECT_THAT(error_of([&] { metadata.strings("wide"); }), HasSubstr("wide should be a list of strings"));
  EXPECT_THAT(error_of([&] { model.tensor("absent"); }), HasSubstr("lacks the tensor absent"));
}

TEST_F(Gguf, NamesForeignFiles) {
  EXPECT_THAT(error_with(""), AllOf(HasSubstr(path), HasSubstr("empty")));
  EXPECT_THAT(error_with("<!doctype html>"), HasSubstr("web page"));
  EXPECT_THAT(error_with(std::string(8, '\0') + R"({"a":{}})"), HasSubstr("safetensors"));
  EXPECT_THAT(error_with("PK\3\4"), HasSubstr("not a GGUF file"));
  EXPECT_THAT(error_of([&] { Model::open(folder.path()); }), HasSubstr("is a folder"));
  EXPECT_THAT(error_of([&] { Model::open(folder / "absent"); }), HasSubstr("No such file"));
}

TEST_F(Gguf, NamesInconsistentHeaders) {
  constexpr int64_t kHuge = int64_t{1} << 62;
  EXPECT_THAT(error_with("GGUF", 4, 1U), HasSubstr("version 1"));
  EXPECT_THAT(error_with("GGUF", 4, 3U << 24), HasSubstr("big-endian"));
  EXPECT_THAT(error_with("GGUF", 8, kHuge), HasSubstr("tensors; the limit"));
  EXPECT_THAT(error_with("GGUF", 16, kHuge), HasSubstr("keys; the limit"));
  EXPECT_THAT(error_with("flag", 4, 13U), HasSubstr("flag has the unknown value type 13"));
  EXPECT_THAT(error_with("wide", 12, kHuge), HasSubstr("runs past the end"));
  EXPECT_THAT(error_with("flag", 0, std::array{'r', 'e', 'a', 'l'}), HasSubstr("real occurs twice"));
  EXPECT_THAT(error_with("gains", 1, '\n'), HasSubstr("is not a name"));
  EXPECT_THAT(error_with("gains", 0, std::array{'f', 'i', 'r', 's', 't'}), HasSubstr("first occurs twice"));
  EXPECT_THAT(error_with("first", 5, 5U), HasSubstr("first claims 5 dimensions"));
  EXPECT_THAT(error_with("first", 9, int64_t{48}), HasSubstr("Q8_0 needs a multiple of 32"));
  EXPECT_THAT(error_with("first", 17, kHuge), HasSubstr("impossible dimension"));
  EXPECT_THAT(error_with("first", 17, int64_t{4}), HasSubstr("gains overlaps"));
  EXPECT_THAT(error_with("first", 25, 39U), HasSubstr("first has the unsupported type 39"));
  EXPECT_THAT(error_with("first", 29, int64_t{2}), HasSubstr("first is not aligned"));
  EXPECT_THAT(error_with("first", 29, int64_t{-32}), HasSubstr("before the end of the tensor first"));
}

TEST_F(Gguf, RefusesEveryTruncation) {
  const std::string contents = contents_of(path);
  const size_t end = contents.find(bytes_of(model.tensor("stack"))) + model.tensor("stack").view.size_bytes();
  for (size_t size = 4; size < end; ++size) ASSERT_THAT(error_with(contents.substr(0, size)), HasSubstr("cut short"));
  EXPECT_EQ(error_with(contents.substr(0, end)), "no error");
}

TEST_F(Gguf, DamagedFileIsRefusedOrWhollyReadable) {
  const std::string contents = contents_of(path);
  for (uint64_t seed = 0; seed < 1000; ++seed) {
    std::string damaged = contents;
    damaged[mix_bits(seed) % 400] = static_cast<char>(mix_bits(~seed));
    if (error_with(damaged) != "no error") continue;
    const Model read = Model::open(path);
    for (const auto& [key, value] : read.metadata().entries()) ASSERT_FALSE(value.summary().empty());
    for (const Tensor& tensor : read.tensors()) ASSERT_NE(damaged.find(bytes_of(tensor)), std::string::npos);
  }
}

TEST_F(Gguf, AdviceLeavesTheWeightsAsTheyAre) {
  const Model read = Model::open(path);
  for (const Tensor* tensor : {&read.tensor("first"), &model.tensor("first")}) {
    read.expect_random_reads(tensor->view);
    read.prefetch(tensor->view);
    read.release_pages(tensor->view);
  }
  expect_same(read, small_model());
  expect_same(model, small_model());
}

TEST_F(Gguf, ReleasedPagesLeaveResidentMemory) {
  constexpr int64_t kBytes = 16 << 20;
  add_random(model, "large", Type::kF32, {kBytes / 4});
  write(path, model);
  const Model read = Model::open(path);
  expect_same(read, model);
  const auto resident_bytes = [] {
    int64_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages >> pages;
    return pages * getpagesize();
  };
  const int64_t before = resident_bytes();
  read.release_pages(read.tensor("large").view);
  EXPECT_GT(before - resident_bytes(), kBytes * 3 / 4);
}

TEST_F(Gguf, UnfinishedWriteKeepsTheOldFile) {
  {
    Writer writer(path, {}, {model.tensor("first")});
    writer.write({model.tensor("first").view.data, 10});
    EXPECT_THAT(error_of([&] { writer.finish(); }), HasSubstr("lacks data for first"));
    EXPECT_THAT(error_of([&] { write(path, model); }), HasSubstr("another process is writing"));
  }
  expect_same(Model::open(path), model);
  EXPECT_FALSE(fs::exists(path + ".partial"));
  EXPECT_THAT(error_of([&] { write(folder / "absent/model.gguf", model); }), HasSubstr("cannot write"));
  EXPECT_THAT(error_of([&] { write(folder.path(), model); }), HasSubstr("not a regular file"));
}

class SplitGguf : public Gguf {
 protected:
  SplitGguf() { write(path, model, {0, 2, 1}); }

  std::string part(int number) const { return folder / ("model-0000" + std::to_string(number) + "-of-00003.gguf"); }

  // By whichever name it is opened, the error names the part.
  void expect_refused(int bad_part, const std::string& cause) const {
    for (const int given : {1, 2}) {
      EXPECT_THAT(error_of([&] { Model::open(part(given)); }), AllOf(HasSubstr(part(bad_part)), HasSubstr(cause)));
    }
  }
};

TEST_F(SplitGguf, OpensByAnyPart) {
  for (const int given : {1, 2, 3}) expect_same(Model::open(part(given)), model);
}

TEST_F(SplitGguf, FirstPartMayEndWithoutPadding) {
  const std::string contents = contents_of(part(1));
  ASSERT_FALSE(contents.ends_with("b\nc"));
  save_file(part(1), contents.substr(0, contents.find("b\nc") + 3));
  expect_same(Model::open(part(1)), model);
}

TEST_F(SplitGguf, NamesABadPart) {
  fs::resize_file(part(3), fs::file_size(part(3)) - 40);
  expect_refused(3, "cut short");
  save_file(part(3), "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n");
  expect_refused(3, "Git LFS pointer");
  save_file(part(3), contents_of(part(2)));
  expect_refused(3, "do not fit its name");
  fs::remove(part(3));
  expect_refused(3, "part 3 of 3 is missing");
}

TEST_F(SplitGguf, RefusesPartsOfDifferentUploads) {
  const std::string old_part = contents_of(part(2));
  write(path, model, {0, 3, 0});
  save_file(part(2), old_part);
  EXPECT_THAT(error_of([&] { Model::open(part(1)); }), HasSubstr("hold 2 tensors, not 3"));
}

TEST_F(SplitGguf, RefusesARenamedPart) { EXPECT_THAT(error_with(contents_of(part(1))), HasSubstr("one of 3 parts")); }

}  // namespace
}  // namespace basalt::gguf
