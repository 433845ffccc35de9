_target_: fault_injection_arm.FaultyArm
fault: none
