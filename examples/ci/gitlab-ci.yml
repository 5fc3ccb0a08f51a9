# Copy into .gitlab-ci.yml, and set the CI/CD variable WOQ_REQUIREMENT to where you keep woq,
# such as git+https://your.host/woq.git@COMMIT. Each check appears among the merge request's tests.
accuracy-gate:
  image: python:3.12
  variables:
    WOQ_CACHE_DIR: $CI_PROJECT_DIR/.cache/woq
    WOQ_CACHE_MAX_GB: "2"
    HF_HOME: $CI_PROJECT_DIR/.cache/huggingface
  cache:
    key: woq
    when: always
    paths: [.cache]
  script:
    - pip install torch --index-url https://download.pytorch.org/whl/cpu
    - pip install "$WOQ_REQUIREMENT"
    - woq run smoke.yaml --out woq-report
  artifacts:
    when: always
    access: developer # the reports quote your evaluation data
    paths: [woq-report]
    reports:
      junit: woq-report/report.xml
