"""Reads the files in deploy/, through their own tools, into the processes that they would start."""

import json
import re
import shutil
import subprocess
import sys
from base64 import b64decode
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from tests.operations.support import ROOT
from tests.support.needs import need


@dataclass
class Process:
    arguments: list[str]  # of `gpusched`
    env: dict[str, str]
    probes: list = field(default_factory=list)  # commands, and paths to get


def output(*argv, **options):
    done = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def fill_in(example, target, values):
    """As its reader would: only what the example asks for."""
    text = re.sub(r"(?m)^(\w+)=$", lambda line: line[0] + values.get(line[1], ""), example)
    target.write_text(text)


def copy_of_deploy(folder):
    return Path(shutil.copytree(ROOT / "deploy", folder / "deploy"))


def compose(folder, values):
    deploy = copy_of_deploy(folder)
    fill_in((deploy / "env.example").read_text(), deploy / ".env", values)
    config = json.loads(output(need("docker-compose"), "config", "--format=json", cwd=deploy))
    addresses = {
        f"postgresql://gpusched:{values['POSTGRES_PASSWORD']}@postgres/gpusched": "DATABASE",
        "redis://redis:6379/0": "BROKER",
    }
    here = {theirs: values[f"GPUSCHED_{name}_URL"] for theirs, name in addresses.items()}
    processes = []
    for service in config["services"].values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", ()))
        if service["image"] == "localhost/gpusched":
            env = {name: here.get(value, value) for name, value in service["environment"].items()}
            checks = service.get("healthcheck", {}).get("test", ())[1:]
            probes = [["sh", "-c", check.replace("$$", "$")] for check in checks]
            processes.append(Process(service["command"], env, probes))
    return processes


def manifests(folder, values):
    base = copy_of_deploy(folder) / "kubernetes"
    for example in base.glob("*.example"):
        fill_in(example.read_text(), example.with_suffix(""), values)
    return list(yaml.safe_load_all(output(need("kustomize"), "build", base)))


def kubernetes(folder, values):
    resources, data = manifests(folder, values), {}
    for each in resources:
        if each["kind"] == "Secret":
            each["data"] = {key: b64decode(value).decode() for key, value in each["data"].items()}
        if "data" in each:
            data[each["metadata"]["name"]] = each["data"]
    processes = []
    for each in (each for each in resources if each["kind"] in ("Job", "Deployment")):
        (container,), env = each["spec"]["template"]["spec"]["containers"], {}
        for source in container.get("envFrom", ()):
            (reference,) = source.values()
            env |= data[reference["name"]]
        for variable in container.get("env", ()):
            reference = variable["valueFrom"]["secretKeyRef"]
            env[variable["name"]] = data[reference["name"]][reference["key"]]
        probes = [probe for name, probe in container.items() if name.endswith("Probe")]
        commands = [probe["exec"]["command"] for probe in probes if "exec" in probe]
        paths = [probe["httpGet"]["path"] for probe in probes if "httpGet" in probe]
        processes.append(Process(container["args"], env, commands + paths))
    return processes


def systemd(folder, values):
    units = copy_of_deploy(folder) / "systemd"
    template, target = units / "gpusched@.service", units / "gpusched.target"
    installed = str(Path(sys.executable).with_name("gpusched"))
    template.write_text(template.read_text().replace("/opt/gpusched/bin/gpusched", installed))
    roles = re.findall(r"gpusched@(\w+)\.service", target.read_text())
    instances = [units / f"gpusched@{role}.service" for role in roles]
    verify = [need("systemd-analyze", "systemd"), "verify", target, *instances]
    remarks = subprocess.run(verify, capture_output=True, text=True)
    assert remarks.returncode == 0 and "gpusched" not in remarks.stderr, remarks.stderr

    before, main = re.findall(r"(?m)^ExecStart(?:Pre)?=\S+ (.*)", template.read_text())
    commands = [before, *(main.replace("%i", role) for role in roles)]
    return [Process(command.split(), values) for command in commands]
