from driver.puppet import puppet  # noqa: F401
