# The grader, for a machine that has no sandbox. docs/grading.md says how to run it.
FROM python:3.12-bookworm
RUN apt-get update && apt-get install -y --no-install-recommends libseccomp2
COPY . /grader
RUN python /grader/install.py --extra instructor --extra kernels --extra models
ENV PATH=/grader/.venv/bin:$PATH
WORKDIR /data
ENTRYPOINT ["compile-grader"]
