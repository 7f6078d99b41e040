"""Fine-tunes the same model with Lightning, resuming from its last checkpoint."""

from pathlib import Path

import lightning
import reviews
import torch
from lightning.pytorch.callbacks import ModelCheckpoint


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = reviews.classifier().train()

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        # Lightning does not save the random state, so each step seeds its own dropout.
        torch.manual_seed(self.global_step)
        loss = self.model(**batch).loss
        self.log("loss", loss, on_step=False, on_epoch=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=2e-5)


lightning.seed_everything(0)
classifier = Classifier()
saving = ModelCheckpoint("checkpoints", monitor="loss", save_last=True)
trainer = lightning.Trainer(
    max_epochs=10, callbacks=[saving], logger=False, enable_progress_bar=False
)
last = Path("checkpoints/last.ckpt")
print(f"resuming from {last}" if last.exists() else "starting afresh")
batches = torch.utils.data.DataLoader(reviews.examples(), batch_size=16)
trainer.fit(classifier, batches, ckpt_path=last if last.exists() else None)
print("checkpoints:", *sorted(path.name for path in last.parent.iterdir()))
classifier.model.save_pretrained("out")
