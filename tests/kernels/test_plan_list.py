"""PlanList and the numbers of variants, compiled from their header alone."""

import subprocess

import pytest

from tests.data import REPOSITORY

PLUGINS = REPOSITORY / "plugins"
# Adds a plan for each "splits tiling block" that it reads, then prints what the list holds.
PROGRAM = """
#include <iostream>
#include "kernels/plan.h"
using namespace trt_deform;

int main() {
  std::cout << int{PlanList::kCapacity} << '\\n';
  PlanList plans;
  try {
    for (Variant v; std::cin >> v.splits >> v.tiling >> v.block;) plans.add({"kernel", v});
  } catch (const std::exception& error) {
    std::cerr << error.what();
  }
  for (const Plan& plan : plans) {
    const Variant v = Variant::of(plan.variant.number());
    std::cout << v.number() << ' ' << v.splits << ' ' << v.tiling << ' ' << v.block << '\\n';
  }
}
"""


@pytest.fixture(scope="module")
def add(tmp_path_factory):
    """Gives the capacity, the variants that were kept by their numbers, and the error."""
    program = tmp_path_factory.mktemp("plans") / "add"
    command = ["g++", "-std=c++14", f"-I{PLUGINS}", "-xc++", "-", "-o", program]
    subprocess.run(command, input=PROGRAM, text=True, check=True)

    def run(variants):
        lines = "\n".join(" ".join(map(str, variant)) for variant in variants)
        done = subprocess.run([program], input=lines, capture_output=True, text=True, check=True)
        (capacity,), *rows = (tuple(map(int, line.split())) for line in done.stdout.splitlines())
        return capacity, {row[0]: row[1:] for row in rows}, done.stderr

    return run


def test_a_plan_past_the_capacity_is_an_error(add):
    capacity, _, _ = add([])
    variants = [(splits, 0, 1) for splits in range(1, capacity + 2)]
    _, kept, error = add(variants[:-1])
    assert (list(kept.values()), error) == (variants[:-1], "")
    assert "more plans than PlanList::kCapacity" in add(variants)[2]


def test_variants_keep_the_numbers_that_engines_store(add):
    numbers = {3: (1, 0, 3), 8049: (9, 0, 49), 710: (1, 7, 10), 3308: (4, 3, 8), 999: (1, 9, 99)}
    assert add(numbers.values())[1:] == (numbers, "")


@pytest.mark.parametrize("variant", [(0, 0, 1), (1, 10, 1), (1, -1, 1), (1, 0, 100), (1, 0, 0)])
def test_a_variant_that_would_take_anothers_number_is_an_error(add, variant):
    _, kept, error = add([variant])
    assert not kept
    assert "does not fit the digits" in error
