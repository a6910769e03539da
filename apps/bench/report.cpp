#include "bench/report.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "console.h"

namespace basalt::app {
namespace {

std::string rounded(double value) { return str("{:.{}f}", value, value < 1 ? 3 : value < 10 ? 2 : 1); }

}  // namespace

double median(std::vector<double> samples) {
  std::ranges::sort(samples);
  return (samples[(samples.size() - 1) / 2] + samples[samples.size() / 2]) / 2;
}

Report::Report(bool json, std::string device, std::vector<Figure> figures)
    : json_(json), device_(std::move(device)), figures_(std::move(figures)) {
  std::string line = device_;
  for (const Figure& figure : figures_) line += str("; {} {}", rounded(figure.value), figure.unit);
  show(line);
}

void Report::add(const Row& row) {
  std::string line = str("{:44} {:>11} us", row.name, rounded(row.seconds * 1e6));
  if (!row.hash.empty()) line += "  " + row.hash;
  for (const Figure& figure : row.figures) line += str(" {:>8} {}", rounded(figure.value), figure.unit);
  show(line);
  rows_.push_back(row);
}

void Report::finish() const {
  if (!json_) return;
  using Json = nlohmann::ordered_json;
  Json report = {{"device", device_}};
  for (const Figure& figure : figures_) report[figure.key] = figure.value;
  for (const Row& row : rows_) {
    Json result = {{"name", row.name}, {"us", row.seconds * 1e6}};
    for (const Figure& figure : row.figures) result[figure.key] = figure.value;
    if (!row.hash.empty()) result["hash"] = row.hash;
    report["results"].push_back(result);
  }
  print(report.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
}

void Report::show(const std::string& line) const { json_ ? note(line) : print(line + "\n"); }

}  // namespace basalt::app
