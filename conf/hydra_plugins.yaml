# What `steadytrain train` changes in the defaults of Hydra's plugins, by the config's name.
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
