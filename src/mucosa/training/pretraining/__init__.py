"""Self-supervised pretraining (Xing and Mouchère, 2022)."""
