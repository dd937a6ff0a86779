"""A Lightning app whose parts are all made by Hydra. Run it as `python -m src.train`."""

import hydra
import lightning
from hydra.utils import instantiate


@hydra.main(version_base="1.3", config_path="../configs", config_name="train")
def main(config):
    lightning.seed_everything(config.seed)
    trainer = instantiate(config.trainer)
    trainer.fit(instantiate(config.model), instantiate(config.data))
    return trainer.callback_metrics["val/loss"].item()


if __name__ == "__main__":
    main()
