"""Run transitions and updates over rows: filtering, smoothing, forecasting and mixing."""
