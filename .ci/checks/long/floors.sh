#!/usr/bin/env bash
# The tests pass, and each light extra does its job, on the oldest versions that pyproject.toml allows.
set -euo pipefail
source .ci/environments.sh

extras=(text image parquet excel plot)
python "$root/.ci/floors.py" "${extras[@]}" > floors.txt
install_in oldest "$wheel[test]" --requirement floors.txt
# One case of each test runs, and every case in bfloat16, which depends most on the versions. The slowest tests are
# left out: they are of onnxdrop's own statistics.
run_tests oldest --ignore tests/native/test_statistics.py -k 'not repeated_splits'
run_tests oldest tests/passes -k bfloat16
run_tests oldest -m real tests/calibration/test_commands.py -k report
run_tests oldest -m real tests/data tests/released tests/tasks tests/real/test_parquet.py
for extra in "${extras[@]}"; do
    main_job oldest "$extra"
done
