#!/usr/bin/env bash
# The tests pass, and each light extra does its job, on the oldest versions that pyproject.toml allows.
set -euo pipefail
source .ci/environments.sh

extras=(text image pandas parquet excel plot)
python "$root/.ci/floors.py" "${extras[@]}" > floors.txt
install_in oldest "$wheel[test]" --requirement floors.txt
run_tests oldest
run_tests oldest -m real tests/calibration/test_commands.py -k report
run_tests oldest -m real tests/data tests/released tests/tasks tests/real/test_parquet.py
for extra in "${extras[@]}"; do
    main_job oldest "$extra"
done
