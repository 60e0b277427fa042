// Draws random problems, times their candidates on a GPU, and fits the cost model to the timings.
#include <iostream>
#include <string>
#include <vector>

#include "samples.hpp"

int main(int count, char** values) try {
  using namespace fusemm::cost_model;
  const std::vector<std::string> words(values + 1, values + count);
  if (words.size() == 3 && words[0] == "draw") {
    draw(std::stoi(words[1]), std::stoul(words[2]));
  } else if (words.size() == 1 && words[0] == "collect") {
    collect(read_samples(std::cin));
  } else if (words.size() == 2 && words[0] == "fit") {
    fit(read_samples(std::cin), words[1]);
  } else if (words.size() == 2 && words[0] == "check") {
    check(read_samples(std::cin), words[1]);
  } else {
    std::cerr << "cost_model draw COUNT SEED > problems\n"
                 "cost_model collect < problems > timings\n"
                 "cost_model fit src/gpu/plan/cost_constants.hpp < timings\n"
                 "cost_model check src/gpu/plan/cost_constants.hpp < timings\n";
    return 2;
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << "cost_model: " << error.what() << '\n';
  return 1;
}
