def test_doctor_holds_the_kernels_to_libtorch(cli):
    report = cli("doctor")
    host = report["devices"][0]
    assert host["name"] == "cpu:0"
    assert (len(host["kernels"]) == 24) == (report["instruction_set"] != "none")
    assert all(0 <= kernel["error"] <= kernel["tolerance"] for kernel in host["kernels"])
    assert [each["subject"] for each in host["rehearsals"]] == [
        "attention in prefill",
        "attention in decode",
        "whole steps",
    ]
    assert all(0 <= each["error"] <= each["tolerance"] for each in host["rehearsals"])
    assert (report["gpu_problem"] is None) == (len(report["devices"]) > 1)


def test_the_kernels_can_be_turned_off(cli, monkeypatch):
    arguments = ["run", "--prompt", "Once", "--max-new-tokens", 12]
    tuned = cli(*arguments)
    monkeypatch.setenv("GENSCOPE_KERNELS", "off")
    assert cli("doctor")["devices"][0]["kernels"] == []
    assert cli(*arguments)["rows"] == tuned["rows"]
