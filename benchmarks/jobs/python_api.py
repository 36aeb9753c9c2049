"""Trains as a user's script would. Its arguments are MODEL DATA OUTPUT, and `make_job`'s keywords as JSON."""

import json
import sys

from trainer_compiler import api

if __name__ == "__main__":
    model, data, output, keywords = sys.argv[1:]
    trainer = api.build(api.make_job(api.load_model(model), **json.loads(keywords)))
    options = api.TrainingOptions(num_train_epochs=2, save_steps=0)
    trainer.train(model, data, output, options, on_update=lambda metrics: None)
