"""Fine-tunes a small model with the stock Trainer, resuming from its last checkpoint."""

import reviews
from transformers import Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

set_seed(0)
arguments = TrainingArguments(
    "checkpoints",
    num_train_epochs=10,
    per_device_train_batch_size=16,
    learning_rate=2e-5,
    save_steps=20,
    save_total_limit=2,
    logging_steps=20,
    disable_tqdm=True,
    report_to="none",
)
trainer = Trainer(reviews.classifier(), arguments, train_dataset=reviews.examples())
last = get_last_checkpoint(arguments.output_dir)
print(f"resuming from {last}" if last else "starting afresh")
trainer.train(resume_from_checkpoint=last)
trainer.save_model("out")
