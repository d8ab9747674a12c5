# The first process of a kind node in the sandbox.
set -eu
# BusyBox's shell would take its own mount.
mount=/usr/local/bin/mount

# A node is a privileged container, and only its network's settings are its own. So the rest becomes
# read-only, and the kubelet is shown the values that it insists on.
$mount --bind /proc/sys /proc/sys
$mount --bind /proc/sys/net /proc/sys/net
$mount -o remount,bind,ro /proc/sys
for name in $(cd /kind/settings && find . -type f); do
    $mount --bind "/kind/settings/$name" "/proc/sys/$name"
done
$mount -o remount,bind,ro /sys

cgroups=/sys/fs/cgroup
if [ -e $cgroups/cgroup.controllers ]; then
    # Version 2 gives controllers only to the children of a cgroup that has no processes.
    mkdir $cgroups/init
    echo $$ >$cgroups/init/cgroup.procs
elif [ ! -e $cgroups/unified/cgroup.controllers ]; then
    mkdir -p $cgroups/unified
    $mount -t cgroup2 cgroup2 $cgroups/unified
fi
$mount --make-rshared /

mkdir -p /etc/cni/net.d /etc/kubernetes/manifests /var/log
cat /proc/sys/kernel/random/uuid | tr -d - >/etc/machine-id
echo 1 >/proc/sys/net/ipv4/ip_forward
containerd >/var/log/containerd.log 2>&1 &
until ctr version >/dev/null 2>&1; do sleep 0.1; done
# kind waits for these words of systemd's.
echo "Reached target Multi-User System"

for image in /kind/images/all/*.tar $(find /kind/images -path "*/$(hostname | cut -d- -f2-)/*.tar"); do
    ctr --namespace k8s.io images import "$image"
done
until [ -s /var/lib/kubelet/config.yaml ] && [ -s /var/lib/kubelet/kubeadm-flags.env ]; do sleep 0.1; done
# kubeadm expects etcd 3.6, and the packages have older ones.
find /etc/kubernetes/manifests -name etcd.yaml | xargs -r sed -i -E \
    -e '/--(feature-gates|watch-progress-notify-interval)=/d' -e 's,/(livez|readyz),/health,'
while :; do
    . /var/lib/kubelet/kubeadm-flags.env
    kubelet $KUBELET_KUBEADM_ARGS --config=/var/lib/kubelet/config.yaml \
        --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf --kubeconfig=/etc/kubernetes/kubelet.conf \
        --cgroup-driver=cgroupfs --cgroup-root=/ --cgroups-per-qos=false --enforce-node-allocatable= \
        --protect-kernel-defaults --make-iptables-util-chains=false --oom-score-adj=0 \
        --feature-gates=KubeletInUserNamespace=true >>/var/log/kubelet.log 2>&1 || sleep 1
done
