"""What the BERT and Trainer scripts are made of."""
