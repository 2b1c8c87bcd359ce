"""What keeps a server on this machine, and on its CPU."""

LOCAL_CPU = dict(
    CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo", no_proxy="127.0.0.1"
)
