# SGLang's official image, with moe-plugin and its kernels. See docs/deploying.md. From the repository's root:
#   docker build -f examples/deploy/sglang.Dockerfile -t moe-sglang .
ARG BASE=lmsysorg/sglang:v1.0.1
FROM ${BASE}

COPY . /opt/moe-plugin/source
RUN python3 -m pip install --no-cache-dir --break-system-packages /opt/moe-plugin/source

# Options of `moe-plugin build`. What is left out is compiled at each container's start, if it is needed.
ARG FORMATS="--format bf16 --format fp8 --format int4 --format mxfp4 --format nvfp4"
ARG TIERS=""
ARG GPUS="--arch 86 --arch 89 --arch 120"
ENV MOE_PLUGIN_CACHE_DIR=/opt/moe-plugin/kernels
RUN moe-plugin build $FORMATS $TIERS
RUN moe-plugin build --device cuda $FORMATS $GPUS

# Downloads and packed experts outlast the container. Flags win over these variables.
ENV MOE_PLUGIN_PLACEMENT=hybrid \
    MOE_PLUGIN_STORE=/data/experts \
    HF_HOME=/data/huggingface \
    SGLANG_CACHE_DIR=/data/sglang
VOLUME /data
ENTRYPOINT ["sglang", "serve", "--model-path"]
