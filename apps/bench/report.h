#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace basalt::app {

// Eight hexadecimal digits.
std::string hash_of(std::span<const uint32_t> words);

struct Figure {
  std::string key;   // In JSON.
  std::string unit;  // In the table.
  double value = 0;
};

struct Row {
  std::string name;
  double seconds = 0;
  std::vector<Figure> figures;
  std::string hash = {};
  std::string plan = {};
  std::vector<Row> details = {};  // Its stages, or its best setting.
};

// Prints a table row by row, or JSON at the end. With JSON the table goes to standard error, as progress.
class Report {
 public:
  Report(bool json, std::string device, std::vector<Figure> figures);

  void add(const Row& row);
  void finish() const;

 private:
  void show(const std::string& line) const;
  void show(const Row& row, const std::string& indent) const;

  bool json_;
  std::string device_;
  std::vector<Figure> figures_;
  std::vector<Row> rows_;
};

}  // namespace basalt::app
