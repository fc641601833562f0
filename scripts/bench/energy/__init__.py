"""The suite `energy`: joules for cases of `prefill`, beside cuBLAS."""
