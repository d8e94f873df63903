"""A package, so that its tests share one app and one browser, which both end before other tests start."""
