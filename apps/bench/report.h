#pragma once

#include <chrono>
#include <string>
#include <vector>

namespace basalt::app {

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

double median(std::vector<double> samples);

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
};

// Prints a table row by row, or JSON at the end. With JSON the table goes to standard error, as progress.
class Report {
 public:
  Report(bool json, std::string device, std::vector<Figure> figures);

  void add(const Row& row);
  void finish() const;

 private:
  void show(const std::string& line) const;

  bool json_;
  std::string device_;
  std::vector<Figure> figures_;
  std::vector<Row> rows_;
};

}  // namespace basalt::app
