# From the root of a clone:  conda env create -f environment.yml && conda activate torch-compile-course
name: torch-compile-course
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch-cpu>=2.13,<2.15
  - cxx-compiler  # with the system's compiler, Inductor cannot vectorise for conda's torch
  - hypothesis>=6.100
  - ipython>=8.20
  - jinja2>=3.1
  - jupyterlab>=4.2
  - jupytext>=1.16
  - matplotlib-base>=3.9
  - nbformat>=5.10
  - nbgrader>=0.9.5,<0.10
  - nbval>=0.11
  - networkx>=3.2
  - platformdirs>=4
  - psutil>=6
  - pygraphviz>=2
  - rich>=13
  - typer>=0.15
  - pip
  - pip:
      - --editable .[instructor,kernels,models]
