#include "core/base/host_memory.h"

#include "tests/support/trace/checks.h"

namespace genscope::test {

class HostMemoryTest : public QObject {
    Q_OBJECT

    /// On a machine with 8,192,000 bytes free and these files.
    static int64_t availableWith(std::map<std::string, std::string> files) {
        const ScratchFolder root;
        files["proc/meminfo"] = "MemTotal: 9000 kB\nMemFree: 10 kB\nMemAvailable: 8000 kB\n";
        for (const auto& [name, content] : files) {
            create_directories((root.path() / name).parent_path());
            replaceFile(root.path() / name, {content});
        }
        return availableHostMemory(root.path());
    }

private Q_SLOTS:
    void withoutALimitItIsTheMachines() {
        QCOMPARE(availableWith({}), 8'192'000);
        QCOMPARE(availableWith({{"proc/self/cgroup", "4:memory:/\n0::/\n"},
                                {"sys/fs/cgroup/memory.max", "max\n"},
                                {"sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n"}}),
                 8'192'000);
    }

    void aContainerHasWhatItDoesNotUseOrOnlyCaches() {
        QCOMPARE(availableWith({{"proc/self/cgroup", "0::/\n"},
                                {"sys/fs/cgroup/memory.max", "1000\n"},
                                {"sys/fs/cgroup/memory.current", "900\n"},
                                {"sys/fs/cgroup/memory.stat", "anon 600\ninactive_file 200\nactive_file 50\n"}}),
                 350);
        QCOMPARE(availableWith({{"proc/self/cgroup", "5:pids:/docker/a\n4:memory:/docker/a\n"},
                                {"sys/fs/cgroup/memory/memory.limit_in_bytes", "1000\n"},
                                {"sys/fs/cgroup/memory/memory.usage_in_bytes", "900\n"},
                                {"sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 200\n"}}),
                 300);
    }

    void theTightestGroupAboveCounts() {
        QCOMPARE(availableWith({{"proc/self/cgroup", "0::/job/task\n"},
                                {"sys/fs/cgroup/job/memory.max", "1000\n"},
                                {"sys/fs/cgroup/job/memory.current", "1100\n"},
                                {"sys/fs/cgroup/job/task/memory.max", "500\n"}}),
                 0);
    }
};

}  // namespace genscope::test

QTEST_GUILESS_MAIN(genscope::test::HostMemoryTest)
#include "host_memory_test.moc"
