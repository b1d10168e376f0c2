"""Shows results: tables, progress, plots and MLflow."""
