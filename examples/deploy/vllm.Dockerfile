# vLLM's official image, with moe-plugin and its kernels. See docs/deploying.md. From the repository's root:
#   docker build -f examples/deploy/vllm.Dockerfile -t moe-vllm .
ARG BASE=vllm/vllm-openai:v0.36.0
FROM ${BASE}

COPY . /opt/moe-plugin/source
RUN python3 -m pip install --no-cache-dir /opt/moe-plugin/source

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
    VLLM_CACHE_ROOT=/data/vllm \
    VLLM_NO_USAGE_STATS=1
VOLUME /data
ENTRYPOINT ["vllm", "serve"]
