"""The types that labels and predictions share: findings, boxes, masks and images."""
