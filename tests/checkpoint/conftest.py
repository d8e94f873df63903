def pytest_configure(config):
    config.addinivalue_line("markers", "slow: needs another tool, and is skipped where that is not installed")
