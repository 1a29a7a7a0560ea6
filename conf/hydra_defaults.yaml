# What `steadytrain train` changes in the configs of Hydra and its plugins, by the config's name.
# A `hydra:` section in your own files wins over these, and so does the command line.

hydra/config:
  job:
    name: steadytrain
  output_subdir: null # a run stores its config and overrides itself

hydra/output/default:
  run:
    dir: runs/${oc.select:recipe.name,run}-${now:%Y%m%d-%H%M%S}
  sweep:
    dir: runs/sweep-${now:%Y%m%d-%H%M%S}

hydra/launcher/submitit_slurm:
  max_num_timeout: 100 # how often a job is requeued at its time limit; the plugin's default is 0
  signal_delay_s: 120 # the time that it has to finish a step and save
  stderr_to_stdout: true
  additional_parameters:
    requeue: true # some clusters turn this off by default

# OmegaConf crashes on an override that merges keys into null.
hydra/sweeper/basic:
  params: {}
hydra/sweeper/optuna:
  params: {}
