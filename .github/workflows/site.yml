# Builds the site, and pushes it to the branch gh-pages, from where Colab opens the labs too.
# Once: under Settings > Pages, choose to deploy from that branch.
name: site

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: write

concurrency:
  group: site
  cancel-in-progress: true

jobs:
  publish:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make site REPOSITORY="$GITHUB_REPOSITORY"
      - name: Publish
        run: |
          git switch --orphan gh-pages
          git --work-tree=build/site add --all
          git -c user.name=github-actions -c user.email=github-actions@users.noreply.github.com \
            commit --quiet --message "Publish the site of $GITHUB_SHA"
          git push --force origin gh-pages
