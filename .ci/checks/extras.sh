#!/usr/bin/env bash
# Each light extra does its job when it is installed alone with the wheel, at the newest versions.
# The development environment cannot show that: its other packages bring what is missing, and hold versions back.
set -euo pipefail
source .ci/environments.sh

for extra in text image pandas parquet excel plot; do
    install_in "$extra" "$wheel[$extra]"
    main_job "$extra" "$extra"
done
install_in text hypothesis pytest
run_tests text -m real tests/data/test_tokenizer.py tests/tasks/test_texts.py
