#include <iostream>

#include "check.h"
#include "ranks.h"

// core_tests NAME FIRST_PORT
int main(int argc, char** argv) {
  if (argc != 3) return 2;
  first_port = std::stoi(argv[2]);
  try {
    all_tests().at(argv[1])();
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
  return 0;
}
